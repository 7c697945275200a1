"""Data files as people save them: each reads like the clean one, or the message says why not."""

import struct
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

TABLE = [[1, 2.5, -3], [4, 5, 6]]
GREY = np.array([[0, 51], [102, 255]], np.uint8)
RGB = np.arange(12, dtype=np.uint8).reshape(2, 2, 3) * 20


def write_png(samples, depth, colour_type, transparent=None):
    """Writes `x.png`, one row of pixels, in forms that Pillow cannot save."""

    def chunk(kind, body):
        return struct.pack(f">I4s{len(body)}sI", len(body), kind, body, zlib.crc32(kind + body))

    width = len(samples) // {0: 1, 2: 3, 4: 2, 6: 4}[colour_type]
    bits = [int(bit) for sample in samples for bit in f"{sample:0{depth}b}"]
    chunks = [
        chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0)),
        b"" if transparent is None else chunk(b"tRNS", struct.pack(">H", transparent)),
        chunk(b"IDAT", zlib.compress(b"\0" + np.packbits(bits).tobytes())),
        chunk(b"IEND", b""),
    ]
    Path("x.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def test_a_csv_takes_complex_numbers_with_huge_or_infinite_parts(klc):
    Path("same.kl").write_text("kernel same(x: c128[N]) -> (y: c128[N]) { y = x }")
    Path("x.csv").write_text("1.5e308+1.5e308j\ninf+1j\n")
    assert klc.json("run same.kl x=x.csv") == {"y": [[1.5e308, 1.5e308], [np.inf, 1]]}


@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), ("<f4", "F"), (">f4", "F")])
def test_npy_in_any_order(klc, dtype, order):
    np.save("x.npy", np.array(TABLE, dtype, order=order))
    assert klc.json("run ops.kl matrix x=x.npy") == {"y": TABLE}


@pytest.mark.parametrize(("dtype", "value"), [("i8", 2**24 + 1), ("f8", 0.1)])
def test_a_big_endian_npy_keeps_its_type_through_a_mut_parameter(klc, dtype, value):
    np.save("x.npy", np.array([value], f">{dtype}"))
    for name in ("y.npy", "y.csv", "y.safetensors"):
        klc(f"run ops.kl scale x=x.npy by=1 --out {name}")
    for saved in (np.load("y.npy"), safetensors.numpy.load_file("y.safetensors")["x"]):
        np.testing.assert_array_equal(saved, np.array([value], dtype), strict=True)
    assert Path("y.csv").read_text() == f"{value}\n"


@pytest.mark.parametrize(
    ("dtype", "name"), [(ml_dtypes.float8_e4m3fn, "f8e4m3"), (ml_dtypes.float8_e5m2, "f8e5m2")]
)
def test_npy_of_f8(klc, dtype, name):
    np.save("x.npy", np.array(TABLE, dtype, order="F"))
    np.savez_compressed("x.npz", np.array(TABLE, dtype))
    assert klc.json(f"run ops.kl same x=x.npy -D T={name}") == {"y": TABLE}
    assert klc.json(f"run ops.kl same x=x.npz -D T={name}") == {"y": TABLE}


def test_npy_of_the_wrong_type_is_not_converted(klc):
    np.save("x.npy", np.ones(3))
    klc.refuses("run ops.kl vector x=x.npy", "f64")


def test_npy_of_bf16_needs_its_type_named(klc):
    np.save("x.npy", np.array(TABLE, ml_dtypes.bfloat16))
    klc.refuses("run ops.kl same x=x.npy", "-D T=bf16")
    assert klc.json("run ops.kl same x=x.npy -D T=bf16") == {"y": TABLE}


def test_complex_numbers_go_through_each_format(klc):
    Path("z.kl").write_text(
        "kernel turn[T: complex](x: T[N], by: T = 1j) -> (y: T[N]) { y = x * by }"
    )
    for file in "y.npy", "y.csv", "y.safetensors":
        klc.json(f"run z.kl x=[1,2.5j,-3-4j] --out y={file}")
        assert klc.json(f"run z.kl x={file} by=-1j") == {"y": [[1, 0], [0, 2.5], [-3, -4]]}


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}]), "never unpickles"),
        (np.zeros(2, "m8[s]"), "timedelta64"),
        (np.array(["a"]), "not one of KL's element types"),
    ],
)
def test_arrays_of_other_things(klc, array, cause):
    np.save("x.npy", array)
    np.savez("x.npz", x=array)
    klc.refuses("run ops.kl same x=x.npy", cause)
    klc.refuses("run ops.kl same x=x.npz:x", cause)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, safetensors.numpy.save_file])
def test_keys(klc, save):
    arrays = {"a": np.zeros(1, "f4"), "layer.0:w": np.array(TABLE, "f4")}
    if save is safetensors.numpy.save_file:
        save(arrays, name := "x.safetensors")
    else:
        save(name := "x.npz", **arrays)
    assert klc.json(f"run ops.kl matrix x={name}:layer.0:w") == {"y": TABLE}
    klc.refuses(f"run ops.kl matrix x={name}:b", "no array `b`; the keys are: `a` and `layer.0:w`")
    klc.refuses(f"run ops.kl matrix x={name}", f"{name}:KEY")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_safetensors_of_narrow_floats(klc, dtype):
    safetensors.numpy.save_file({"w": np.array(TABLE, dtype)}, "x.safetensors")
    assert klc.json("run ops.kl same x=x.safetensors") == {"y": TABLE}


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.png"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.6])
def test_a_file_cut_short(klc, name, kept):
    noise = np.random.default_rng(0).integers(0, 256, (30, 30), np.uint8)
    np.save("x.npy", noise)
    np.savez("x.npz", noise)
    safetensors.numpy.save_file({"w": noise}, "x.safetensors")
    Image.fromarray(noise).save("x.png")
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[: int(kept * len(whole))])
    klc.refuses(f"run ops.kl grey x={name}", f"`x`: {name} ")


@pytest.mark.parametrize("name", ["a.npy", "a.npz:k", "a.safetensors:k", "a.csv", "a.png"])
def test_a_missing_file(klc, name):
    klc.refuses(f"run ops.kl same x={name}", f"{name.removesuffix(':k')}: No such file")


def test_an_unusual_name(klc):
    Path("données [bold]=1.CSV").write_text("1\n2\n")
    assert klc.json("run ops.kl vector 'x=données [bold]=1.CSV'") == {"y": [1, 2]}


@pytest.mark.parametrize(
    "text",
    [
        "1,2.5,-3\n4,5,6",
        "\ufeff1,2.5,-3\r\n4,5,6\r\n",
        "1,2.5,-3\r4,5,6\r",
        "a,b,c\n1,2.5,-3\n4,5,6\n",
        '"größe, in m",x1,"two\nlines"\n"1","2.5","-3"\n4,5,6\n',
        "a;b;c\n1;2.5;-3\n4;5;6\n",
        "a;b;c\n1;2,5;-3\n4;5;6\n",
        "1\t2.5\t-3\n4\t5\t6\n",
        "\n\n1, 2.5 , -3\n\n  \n4,5,6\n\n",
        ",,\na,b,c\n1,2.5,-3\n4,5,6\n",
        "#a,#n,#name\n1,2.5,\N{MINUS SIGN}3\n4,5,6\n",
        "sep=;\n1;2,5;-3\n4;5;6\n",
        ",1,2.5,-3,,\n,4,5,6,,\n",
        "# a b c\n1e0,+2.5,-3.0\n4,5,6\n",
    ],
)
def test_csv_forms(klc, text):
    Path("x.csv").write_bytes(text.encode())
    assert klc.json("run ops.kl matrix x=x.csv") == {"y": TABLE}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no numbers"),
        (b"a,b\n", "no numbers under the header"),
        (b"1,2\n\n3\n", "line 3 has 1 values, but line 1 has 2"),
        (b"Sales\na,b\n1,2\n", "one header line"),
        (b"1,2,3\n4,,6\n", "line 2: a cell is empty"),
        (b'1\n""\n3\n', "line 2: every cell is empty"),
        (b"1,2\n,\n3,4\n", "line 2: every cell is empty; write nan for each missing value"),
        (b",\n1,2\n", "line 1: every cell is empty"),
        (b"a;b\n1;2\n;\n", "line 3: every cell is empty"),
        (b"1\t2\n\t\n3\t4\n", "line 2: every cell is empty"),
        (b"#N/A\n3\n", "line 1: `#N/A` is not a number; write nan for a missing value"),
        (b"#DIV/0!,#NAME?\n3,4\n", "line 1: `#DIV/0!` is not a number"),
        (b"<NA>\n3\n", "line 1: `<NA>` is not a number"),
        (b"1,-1e999\n", "line 1: `-1e999` is too large"),
        (b"1,1e999+1j\n", "line 1: `1e999+1j` is too large"),
        (b"1,inf-1e999j\n", "line 1: `inf-1e999j` is too large"),
        (b"1,two\n3,4\n", "line 1: `two` is not a number"),
        (b"NA\n3\n", "line 1: `NA` is not a number"),
        (b"1O\n3\n", "line 1: `1O` is not a number"),
        (b'"1,234",5\n', "`1,234` is not a number"),
        (b"1,234;5\n", "decimals or thousands"),
        (b"1,5;1.234\n", "decimals or thousands"),
        (b",a,b\n0,1,2\n", "numbers the rows"),
        ("1,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_csv_that_could_be_misread(klc, data, cause):
    Path("x.csv").write_bytes(data)
    klc.refuses("run ops.kl matrix x=x.csv", cause)


def test_a_declared_delimiter_is_obeyed_in_a_file_of_one_column(klc):
    Path("x.csv").write_text("sep=;\n1,5\n2,25\n")
    assert klc.json("run ops.kl matrix x=x.csv") == {"y": [[1.5], [2.25]]}


def test_one_csv_row_or_column_is_as_the_parameter_wants(klc):
    Path("row.csv").write_text("1,2\n")
    Path("column.csv").write_text("x\n1\n2\n")
    Path("cell.csv").write_text("3\n")
    assert klc.json("run ops.kl vector x=row.csv") == {"y": [1, 2]}
    assert klc.json("run ops.kl matrix x=column.csv") == {"y": [[1], [2]]}
    assert klc.json("run ops.kl scale x=column.csv by=cell.csv") == {"x": [3, 6]}


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_a_grey_picture_in_any_mode(klc, mode):
    Image.fromarray(GREY).convert(mode).save("x.png")
    assert klc.json("run ops.kl grey x=x.png") == {"y": GREY.tolist()}
    assert klc.json("run ops.kl rgb x=x.png") == {"y": np.dstack([GREY] * 3).tolist()}


def test_a_colour_picture_in_any_mode(klc):
    picture = Image.fromarray(RGB)
    for saved in (picture, picture.convert("RGBA"), picture.quantize(4)):
        saved.save("x.png")
        assert klc.json("run ops.kl rgb x=x.png") == {"y": RGB.tolist()}
        klc.refuses("run ops.kl grey x=x.png", "convert the picture to grey")


def test_transparency_is_not_dropped(klc):
    Image.fromarray(rgba := np.dstack([RGB, GREY])).save("x.png")
    assert klc.json("run ops.kl same x=x.png") == {"y": rgba.tolist()}
    klc.refuses("run ops.kl rgb x=x.png", "is RGBA, but the kernel takes RGB")


def test_pixels_as_floats_run_from_zero_to_one_at_any_depth(klc):
    for pixels in (GREY, GREY.astype(np.uint16) * 257):
        Image.fromarray(pixels).save("x.png")
        np.testing.assert_allclose(klc.json("run ops.kl matrix x=x.png")["y"], [[0, 0.2], [0.4, 1]])


def test_16_bit_grey(klc):
    Image.fromarray(np.array([[1, 65535]], np.uint16)).save("x.png")
    assert klc.json("run ops.kl same x=x.png") == {"y": [[1, 65535]]}
    klc.refuses("run ops.kl grey x=x.png", "the picture has 16 bits")


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("transparent", [0, 1])
def test_a_transparent_grey_level_becomes_alpha(klc, depth, transparent):
    levels, white = [0, 1, 2**depth - 1], 65535 if depth == 16 else 255
    write_png(levels, depth, 0, transparent)
    pixels = [[level * white // levels[-1], white * (level != transparent)] for level in levels]
    assert klc.json("run ops.kl same x=x.png") == {"y": [pixels]}
    klc.refuses("run ops.kl matrix x=x.png", "flatten its transparent parts")


@pytest.mark.parametrize(
    ("colour_type", "cause"),
    [(2, "16-bit colour"), (4, "16-bit grey with alpha"), (6, "16-bit colour")],
)
def test_16_bit_channels_are_not_cut_to_8(klc, colour_type, cause):
    write_png(range(12), 16, colour_type)
    klc.refuses("run ops.kl same x=x.png", cause)


def test_a_jpeg_named_png(klc):
    Image.fromarray(RGB).save("x.png", "JPEG")
    klc.refuses("run ops.kl rgb x=x.png", "not a PNG")
