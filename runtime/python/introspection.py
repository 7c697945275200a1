"""A kernel's signature as `inspect` shows it."""

from __future__ import annotations

import inspect
import keyword

from klc.lang.signature import Parameter, Signature, TypeGeneric
from klc.runtime.call.arguments import OPTIONS


def python_signature(signature: Signature) -> inspect.Signature:
    """KL allows what Python does not: its keywords as names, and a default before a parameter
    with none. Such a name gains an underscore here, and such a default is not shown."""
    shown = []
    for index, parameter in enumerate(signature.parameters):
        is_optional = not any(later.is_required for later in signature.parameters[index:])
        shown.append(
            inspect.Parameter(
                _python_name(parameter.name),
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=parameter.default if is_optional else inspect.Parameter.empty,
                annotation=_type_text(parameter),
            )
        )
    by_name = {
        generic.name: None if isinstance(generic, TypeGeneric) else generic.default
        for generic in signature.generics
    } | dict.fromkeys(OPTIONS)
    shown += [
        inspect.Parameter(_python_name(name), inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in by_name.items()
    ]
    results = ", ".join(map(_type_text, signature.results))
    return inspect.Signature(shown, return_annotation=results or None)


def _python_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _type_text(parameter: Parameter) -> str:
    shape = parameter.shape_text if parameter.shape or parameter.batch else ""
    return f"{'mut ' if parameter.mutable else ''}{parameter.elem}{shape}"
