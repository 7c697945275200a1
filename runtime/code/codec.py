"""Signatures and variants as JSON data, for the disk cache and for `.klm` files.

Both are read only by the klc that wrote them, so this encoding is free to change.
"""

from __future__ import annotations

import json
from dataclasses import fields, is_dataclass, replace
from typing import Any, get_args

from klc.compiler.abi import slots
from klc.compiler.abi.variant import LaunchInfo, Site, Variant
from klc.lang import signature
from klc.lang.elements import Elem
from klc.lang.environment import default_float_mode

_RECORDS: dict[str, type] = {
    record.__name__: record
    for record in (
        *get_args(signature.BindingStep),
        signature.ConstGeneric,
        signature.FunctionGeneric,
        signature.NamedAxis,
        signature.GenericElem,
        signature.Parameter,
        signature.Signature,
        signature.Term,
        signature.TypeGeneric,
        slots.Address,
        slots.BatchExtent,
        slots.Stride,
        complex,
        LaunchInfo,
        Site,
        Variant,
    )
}


# Under flush-to-zero, Python would write and read 1e-310 as 0.
@default_float_mode()
def encode(value: object) -> bytes:
    """One line of JSON, for nested tuples of records, elements, text and numbers."""
    return json.dumps(_flattened(value), separators=(",", ":")).encode()


@default_float_mode()
def decode(data: bytes) -> Any:
    return _restored(json.loads(data))


def encode_variant(variant: Variant) -> bytes:
    return encode(replace(variant, object_code=b"")) + b"\n" + variant.object_code


def decode_variant(data: bytes) -> Variant:
    header, _, object_code = data.partition(b"\n")
    variant: Variant = decode(header)
    return replace(variant, object_code=object_code)


def _flattened(value: object) -> object:
    if isinstance(value, Elem):
        return {"Elem": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if is_dataclass(value):
        parts = [getattr(value, field.name) for field in fields(value)]
        return {type(value).__name__: _flattened(parts)}
    if isinstance(value, tuple | list):
        items, name = list(map(_flattened, value)), type(value).__name__
        return {name: items} if name in _RECORDS else items
    return None if value == b"" else value


def _restored(data: object) -> object:
    if isinstance(data, list):
        return tuple(map(_restored, data))
    if isinstance(data, dict):
        ((name, contents),) = data.items()
        return Elem.parse(contents) if name == "Elem" else _RECORDS[name](*map(_restored, contents))
    return data
