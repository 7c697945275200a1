"""What DLPack calls each element type."""

from __future__ import annotations

from klc.lang.elements import Elem

_INT, _UINT = 0, 1
_OF_KINDS = {"float": 2, "complex": 5, "bool": 6}
_OF_TYPES = {Elem.BF16: 4, Elem.F8E4M3: 10, Elem.F8E5M2: 12}


def dlpack_code(elem: Elem) -> int:
    """The `DLDataTypeCode` of a type that is not atomic."""
    return _OF_TYPES.get(elem) or _OF_KINDS.get(elem.kind, _INT if elem.is_signed else _UINT)
