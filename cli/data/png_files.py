"""Reads and writes `.png`: `[H, W]` for grey, or `[H, W, C]` with 2, 3 or 4 channels."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from klc.cli.errors import DataError
from klc.cli.terminal import warn
from klc.lang.phrases import counted
from klc.lang.signature import Parameter

CHANNELS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
GREY_DEPTHS = {"1": 1, "L;2": 2, "L;4": 4, "L": 8, "I;16B": 16}
"""The bits of a grey sample in the file, by Pillow's raw mode."""


def read(path: Path, parameter: Parameter) -> NDArray[Any]:
    """The pixels, with the channels that `parameter` asks for wherever that loses nothing."""
    pixels = _pixels(path)
    held = pixels.shape[2]
    match [term.formula for term in parameter.shape or ()], parameter.batch:
        case [_, _], None:
            return _with_channels(pixels, 1, path)[:, :, 0]
        case [_, _, int(wanted)], _ if wanted in CHANNELS:
            return _with_channels(pixels, wanted, path)
        case [_, _, _], _:
            return pixels
        case _:
            return pixels[:, :, 0] if held == 1 else pixels


def write(file: IO[bytes], name: str, array: NDArray[Any]) -> None:
    """`u16` grey has 16 bits. Other integers run from 0 to 255; floats and `bool` from 0 to 1."""
    if array.dtype.kind == "c":
        raise DataError(f"a .png holds no complex numbers, and `{name}` does")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNELS)):
        raise DataError(
            f"a .png is [H, W] or [H, W, C] with C up to 4, and not empty, but `{name}` is"
            f" {list(array.shape)}"
        )
    if array.dtype != np.uint16 or array.ndim == 3:
        array = _levels(name, array)
    Image.fromarray(np.ascontiguousarray(array)).save(file, "PNG")


def _levels(name: str, array: NDArray[Any]) -> NDArray[np.uint8]:
    kind, white = ("integers", 255) if array.dtype.kind in "iu" else ("floats", 1)
    values = array.astype(np.float64)
    if np.isnan(values).any():
        raise DataError(f"a .png cannot show the NaN in `{name}`; replace it, or use .npy")
    # One step of slack on each side keeps the scaling finite, and what is outside, outside.
    levels = np.rint(values.clip(-1, white + 1) * (255 / white))
    if outside := int(np.count_nonzero((levels < 0) | (levels > 255))):
        warn(
            f"a .png takes {kind} from 0 to {white}, but `{name}` runs from"
            f" {values.min():g} to {values.max():g}; clipped {counted(outside, 'value')}"
        )
    return np.asarray(levels.clip(0, 255), np.uint8)


def _pixels(path: Path) -> NDArray[Any]:
    """`[H, W, C]`, as the file has them. A palette is looked up."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            # Only `verify` looks at the pixels' checksums, and it spends the image.
            Image.open(file, formats=["PNG"]).verify()
            image = Image.open(file, formats=["PNG"])
            if getattr(image, "is_animated", False):
                raise DataError(f"{path} is an animation; save one frame of it")
            raw_mode = str(image.tile[0][3]) if image.tile else ""
            if raw_mode in GREY_DEPTHS:
                return _grey_pixels(image, GREY_DEPTHS[raw_mode])
            # Pillow would drop the low byte of each sample without a word.
            if ";16" in raw_mode:
                held = CHANNELS[2] if raw_mode.startswith("LA") else "colour"
                raise DataError(f"{path} has 16-bit {held}; save it with 8 bits, or as .npy")
            if image.mode == "LA":
                return np.array(image)
            return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        except UnidentifiedImageError:
            raise DataError(f"{path} is not a PNG picture") from None
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise DataError(f"{path} cannot be read: {error}") from None


def _grey_pixels(image: Image.Image, depth: int) -> NDArray[Any]:
    """Grey over the range of `u8` or `u16`, with alpha if the file names a transparent level.

    Pillow scales the samples of a shallow picture, but not that level.
    """
    grey: NDArray[Any] = np.array(image, "u2") if depth == 16 else np.array(image.convert("L"))
    if "transparency" not in image.info:
        return grey[:, :, None]
    white, top_level = np.iinfo(grey.dtype).max, 2**depth - 1
    transparent = (image.info["transparency"] & top_level) * (white // top_level)
    return np.dstack([grey, np.where(grey == transparent, 0, white).astype(grey.dtype)])


def _with_channels(pixels: NDArray[Any], wanted: int, path: Path) -> NDArray[Any]:
    held = pixels.shape[2]
    opaque = np.full_like(pixels[:, :, :1], np.iinfo(pixels.dtype).max)
    colour, alpha = (pixels, opaque) if held % 2 else (pixels[:, :, :-1], pixels[:, :, -1:])
    mismatch = f"{path} is {CHANNELS[held]}, but the kernel takes {CHANNELS[wanted]}"
    if wanted < 3 and (colour != colour[:, :, :1]).any():
        raise DataError(f"{mismatch}; convert the picture to grey")
    if wanted % 2 and (alpha != opaque).any():
        raise DataError(f"{mismatch}; flatten its transparent parts onto a background")
    colour = colour[:, :, :1] if wanted < 3 else np.broadcast_to(colour, (*colour.shape[:2], 3))
    return np.concatenate([colour] if wanted % 2 else [colour, alpha], axis=2)
