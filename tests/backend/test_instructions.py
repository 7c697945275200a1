"""The instructions that speed depends on."""

import re
from collections import Counter

import numpy as np
import pytest
from backend.rig import SITE, Rig, bit_lengths, i64

from klc.compiler.lane import ops as lane
from klc.lang.elements import Elem
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import constant

V3, V4 = "x86-64-v3", "x86-64-v4"


def mnemonics(code):
    """Of the launch alone. On a GPU, each without its predicate."""
    launch = code.partition(".Lfunc_end0")[0]
    return Counter(re.findall(r"(?:^\t|; )(?:@%p\d+ )?([a-z][\w.]*)", launch, re.MULTILINE))


def mapping(arch, lanes, opcode, source, result, second=None):
    rig = Rig(arch, threads=128)
    area = rig.area(np.empty(64), read_only=True)
    args = [rig.read(area, source, rig.worker, lanes)]
    if second is not None:
        args.append(rig.read(area, source, 0, lanes) if second is ... else constant(source, second))
    rig.write(rig.area(np.empty(0)), rig.worker, rig.compute(opcode, *args, elem=result))
    return mnemonics(rig.code())


@pytest.mark.parametrize(
    ("arch", "lanes", "source", "result", "wanted"),
    [
        ("sm_80", 8, "f32", "bf16", {"cvt.rn.bf16x2.f32": 4, "ld.global.nc.v4.b32": 2}),
        ("sm_80", 8, "f32", "f16", {"cvt.rn.f16x2.f32": 4, "st.global.v4.b32": 1}),
        ("sm_80", 8, "bf16", "f32", {"shl.b32": 4, "and.b32": 4, "prmt.b32": 0}),
        ("sm_90", 8, "f32", "f8e4m3", {"cvt.rn.satfinite.e4m3x2.f32": 4}),
        ("sm_90", 4, "f32", "i32", {"cvt.rzi.s32.f32": 4, "selp.b32": 0}),
        (V3, 8, "f32", "f16", {"vcvtps2ph": 1}),
        (V3, 8, "f32", "i32", {"vcvttps2dq": 1, "vcvttss2si": 0}),
        (V3, 8, "f32", "u8", {"vcvttps2dq": 1, "vmaxps": 1, "vminps": 1}),
        (V3, 4, "f64", "i64", {"vroundpd": 2, "vcvttsd2si": 0}),
        (V3, 8, "i64", "f32", {"vcvtpd2ps": 2, "vcvtsi2ss": 0}),
        (V4, 16, "f16", "f32", {"vcvtph2ps": 1}),
        ("aarch64", 4, "f32", "i32", {"fcvtzs": 1, "fcmge": 0}),
    ],
)
def test_casts(arch, lanes, source, result, wanted):
    found = mapping(arch, lanes, Opcode.CAST, Elem.parse(source), Elem.parse(result))
    assert {name: found[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("arch", "lanes", "opcode", "elem", "second", "wanted"),
    [
        ("sm_80", 4, "max", "f32", ..., {"max.NaN.f32": 4}),
        ("sm_80", 4, "mul", "f32", ..., {"mul.rn.f32": 4}),
        ("sm_80", 4, "div", "f32", ..., {"div.rn.f32": 4}),
        ("aarch64", 4, "max", "f32", ..., {"fmax": 1}),
        (V3, 8, "max", "f32", -88.0, {"vmaxps": 1, "vcmpunordps": 0}),
        (V3, 8, "min", "f32", ..., {"vminps": 2, "vorps": 1, "vblendvps": 0}),
        (V4, 16, "max", "f32", ..., {"vmaxps": 2, "vpternlogd": 1}),
        (V3, 8, "floordiv", "i32", ..., {"vdivpd": 2, "divl": 0}),
        (V3, 8, "mod", "i32", 7, {"vpmuludq": 2, "vdivpd": 0}),
        (V3, 4, "floordiv", "i64", 1 << 40, {"vdivpd": 0, "divq": 0}),
    ],
)
def test_arithmetic(arch, lanes, opcode, elem, second, wanted):
    found = mapping(arch, lanes, Opcode(opcode), Elem.parse(elem), Elem.parse(elem), second)
    assert {name: found[name] for name in wanted} == wanted


@pytest.mark.parametrize("arch", [V3, "aarch64", "sm_90"])
@pytest.mark.parametrize("fast", [False, True])
def test_only_fast_code_is_fused(arch, fast):
    rig = Rig(arch)
    area = rig.area(np.empty(0))
    a, b, c = (rig.read(area, Elem.F32, k, 4) for k in range(3))
    with rig.fast_math(fast):
        rig.write(area, 0, rig.compute(Opcode.ADD, rig.compute(Opcode.MUL, a, b), c))
    assert bool(re.search(r"vfmadd|fmla|fma\.rn", rig.code())) == fast


def test_a_masked_row_stays_packed_in_a_gpu_thread_s_registers():
    rig, row = Rig("sm_90", threads=128, resident=4), lane.Private("row", 64)
    source, result = rig.area(np.empty(0), read_only=True), rig.area(np.empty(0))
    inside = rig.compute(Opcode.LT, rig.worker, rig.number)
    with rig.loop(4) as k:
        place = rig.place(source, Elem.BF16, k, 8)
        rig.write(row, k, rig.make(lane.Read, Elem.BF16, place, inside, "streaming", lanes=8))
    rig.emit(lane.Barrier("block"))
    with rig.loop(4) as k:
        place = rig.place(result, Elem.BF16, k, 8)
        rig.emit(lane.Write(place, rig.read(row, Elem.BF16, k, 8), 8, inside))
    ptx = rig.code()
    found = mnemonics(ptx)
    assert found["ld.global.cs.nc.v4.u32"] == found["st.global.v4.u32"] == 4
    assert not re.search(r"bra|\.local|prmt|\.b16", ptx)
    assert ".reqntid 128" in ptx and ".minnctapersm 4" in ptx


def test_a_butterfly_needs_no_lane_number():
    rig = Rig("sm_80", threads=64)
    own = rig.cast(rig.compute(Opcode.AND, rig.worker, i64(31)), Elem.I32)
    partner = rig.compute(Opcode.XOR, own, constant(Elem.I32, 4))
    theirs = rig.make(lane.Shuffle, Elem.I32, own, partner, constant(Elem.U32, -1))
    rig.write(rig.area(np.empty(0)), rig.worker, theirs)
    assert re.search(r"shfl.sync.bfly.b32\s+%r\d+, %r\d+, 4, 31, -1", rig.code())


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_gpu_reads_ahead_but_never_ahead_of_a_check(is_guarded):
    rig = Rig("sm_80", threads=64)
    source, result = rig.area(np.empty(64), read_only=True), rig.area(np.empty(0))
    rig.write(result, 0, rig.compute(Opcode.SQRT, rig.read(source, Elem.F32, rig.worker)))
    if is_guarded:
        rig.branch(
            rig.compute(Opcode.LT, i64(9), rig.number), lambda: rig.emit(lane.Fail(SITE, ()))
        )
    rig.write(result, 1, rig.read(source, Elem.F32, rig.number))
    order = re.findall(r"ld.global.nc|sqrt", rig.code())
    assert order.index("sqrt") == (1 if is_guarded else 2)


def test_an_addition_whose_old_value_is_unused_does_not_wait():
    rig = Rig("sm_80")
    place = rig.place(rig.area(np.empty(0)), Elem.F32, 0)
    old = rig.make(lane.Update, Elem.F32, "add", place, (constant(Elem.F32, 1),))
    rig.make(lane.Update, Elem.F32, "add", place, (old,))
    assert re.findall(r"\t(atom|red)\.", rig.code()) == ["atom", "red"]


@pytest.mark.parametrize(("arch", "lanes"), [(V3, 8), (V4, 16)])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_aligned_streaming_writes_go_round_the_cache(arch, lanes, is_aligned):
    rig = Rig(arch)
    place = lane.Location(
        rig.area(np.empty(0)).memory, i64(0), i64(4), 4 * lanes if is_aligned else 4
    )
    rig.emit(lane.Write(place, rig.cast(rig.number, Elem.F32), lanes, cache="streaming"))
    found = mnemonics(rig.code())
    assert found["vmovntps"] == found["sfence"] == is_aligned


@pytest.mark.parametrize("lanes", [16, 32])
def test_a_vote_over_several_registers_tests_once(lanes):
    rig = Rig(V3)
    area = rig.area(np.empty(0))
    is_large = rig.compute(Opcode.LT, constant(Elem.F32, 86), rig.read(area, Elem.F32, 0, lanes))
    rig.write(area, 0, rig.make(lane.Vote, Elem.BOOL, "any", is_large))
    found = mnemonics(rig.code())
    assert (found["vtestps"], found["vpackssdw"]) == (1, 0)


@pytest.mark.parametrize("arch", [V3, V4, "aarch64"])
def test_a_divergent_loop_does_not_repack_its_masks(arch):
    found = mnemonics(bit_lengths(arch, np.empty(0, np.int32))[0].code())
    assert not [name for name in found if re.match("vpack|vpmovzx|kunpck|kshift|uzp|ushll", name)]


def test_a_narrowing_store_of_one_lane_keeps_its_mask():
    """Without it, LLVM wrote all 8 bytes of the lane, over the element's neighbours."""
    rig = Rig(V4)
    wide = rig.read(rig.area(np.empty(64), read_only=True), Elem.I64, rig.worker, 4)
    narrow = rig.compute(Opcode.CAST, wide, elem=Elem.I8)
    every_fourth = lane.Location(rig.area(np.empty(0)).memory, i64(0), i64(4), 1)
    rig.emit(lane.Write(every_fourth, narrow, 4))
    assert len(re.findall(r"\) \{%k\d\}", rig.code())) == 4
