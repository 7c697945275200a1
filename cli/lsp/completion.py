"""The names that may be written at a place. Works on the syntax tree, so on unfinished code too."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from lsprotocol.types import CompletionItem as Item
from lsprotocol.types import CompletionItemKind as Kind

from klc.compiler.schedule.vocabulary import CHOICES, TARGET
from klc.grammar.words import CLAUSE_WORDS, CONSTANT_WORDS, DECLARING_WORDS, RESERVED, TYPE_WORDS
from klc.lang.check.builtins.table import BUILTINS
from klc.lang.check.model import attributes
from klc.lang.check.model.modules import library, library_names, math
from klc.lang.check.model.wording import header_text
from klc.lang.errors import CompileError
from klc.lang.imports import Resolver
from klc.lang.source import Source
from klc.lang.syntax import ast
from klc.lang.syntax.library import Definition
from klc.lang.syntax.parser import parse


def completions(source: Source, offset: int, resolver: Resolver) -> list[Item]:
    """What fits at `offset`, nearest scope first. The editor filters it by what has been typed."""
    before = source.text[source.text.rfind("\n", 0, offset) + 1 : offset]
    code = re.sub(r'"(?:[^"\\]|\\.)*"', "", before)
    if word := re.fullmatch(r'\s*@schedule\([^#]*?(\w+) *= *"[\w-]*', code):
        kind = TARGET if word[1] == "target" else CHOICES.get(word[1])
        return [Item(each, kind=Kind.EnumMember) for each in (kind.words if kind else ())]
    if "#" in code or '"' in code or re.search(r"\b\d+\.$", code):
        return []
    if re.fullmatch(r"\s*@\w*", code):
        return [Item(name, kind=Kind.Keyword) for name in attributes.PLACES]
    if re.fullmatch(r"\s*@schedule\((?:(?:[^()]|\([^()]*\))*,)? *\w*", code):
        return [Item("when", kind=Kind.Property, detail="a condition, as in `requires`")] + [
            Item(name, kind=Kind.Property, detail=kind.values, documentation=kind.meaning)
            for name, kind in {"target": TARGET, **CHOICES}.items()
        ]
    if re.fullmatch(r"\s*(import|from) +\w*", code):
        return [Item(name, kind=Kind.Module) for name in library_names()]
    if listing := re.fullmatch(r"\s*from +(\w+) +import [\w, ]*", code):
        return list(_exports(_module(source, listing[1], resolver)))

    module, _ = parse(source)
    if member := re.search(r"(\b\w+|[)\]])\.\w*$", code):
        return _members(source, module, member[1], resolver)
    return _in_scope(module, offset)


def _members(source: Source, module: ast.Module, owner: str, resolver: Resolver) -> list[Item]:
    """What may follow `owner.`. Types are not known here, so the fields of every struct may."""
    imported = (node.module.name for node in module.declarations if isinstance(node, ast.Import))
    if owner in imported:
        return list(_exports(_module(source, owner, resolver)))
    structs = (node for node in module.declarations if isinstance(node, ast.Struct))
    fields = (field.name.name for node in structs for field in node.fields.items)
    names = dict.fromkeys(("shape", "size", "rank", "re", "im", *fields))
    return [Item(name, kind=Kind.Property) for name in names]


def _in_scope(module: ast.Module, offset: int) -> list[Item]:
    scopes = [
        reversed([Item(name.name, kind=Kind.Variable) for name in _locals(module, offset)]),
        _declared(module.declarations),
        _always_in_scope(),
        (_function(name, it.parameters.usage, it.doc) for name, it in BUILTINS.items()),
        (Item(word, kind=Kind.Class) for word in sorted(TYPE_WORDS)),
        (Item(word, kind=Kind.Constant) for word in sorted(CONSTANT_WORDS)),
        (
            Item(word, kind=Kind.Keyword)
            for word in sorted(RESERVED | CLAUSE_WORDS | {*DECLARING_WORDS})
        ),
    ]
    items: dict[str, Item] = {}
    for rank, scope in enumerate(scopes):
        for item in scope:
            item.sort_text = f"{rank}{item.label}"
            items.setdefault(item.label, item)
    return list(items.values())


def _module(importer: Source, name: str, resolver: Resolver) -> Source | None:
    try:
        return resolver(importer, name)
    except (CompileError, OSError):
        return None


def _exports(source: Source | None) -> Iterator[Item]:
    declarations = parse(source)[0].declarations if source else ()
    own = (node for node in declarations if isinstance(node, Definition))
    return (item for item in _declared(own) if not item.label.startswith("_"))


def _always_in_scope() -> Iterator[Item]:
    module = math()
    for name in module.exported():
        home = library(module.imported[name][0].name) if name in module.imported else module
        yield from _declared([home.definitions[name]] if home else [])


def _function(name: str, header: str, doc: str) -> Item:
    return Item(name, kind=Kind.Function, detail=header, documentation=doc)


def _declared(declarations: Iterable[ast.Decl]) -> Iterator[Item]:
    for node in declarations:
        match node:
            case ast.Function() | ast.Kernel():
                yield _function(node.name.name, header_text(node), node.doc)
            case ast.Gradient():
                yield _function(node.name.name, node.span.text, node.doc)
            case ast.Const():
                yield Item(node.name.name, kind=Kind.Constant, documentation=node.doc)
            case ast.Alias() | ast.Struct():
                yield Item(node.name.name, kind=Kind.Struct, documentation=node.doc)
            case ast.Import():
                yield Item(node.module.name, kind=Kind.Module)
            case ast.FromImport():
                yield from (Item(name.name, kind=Kind.Function) for name in node.names)


def _locals(node: ast.Node, offset: int) -> Iterator[ast.Name]:
    """The names bound in `node` that are in scope at `offset`, outermost first."""
    match node:
        case ast.Function() | ast.Kernel():
            yield from (generic.name for generic in node.generics)
            results = node.results if isinstance(node, ast.Kernel) else ()
            for parameter in node.parameters + results:
                yield parameter.name
                yield from (name for name in _names(parameter.type) if name.name[0].isupper())
        case ast.For() | ast.ParallelLoop() | ast.Comprehension():
            yield from _names(node.pattern)
    for child in node.children():
        has_ended = child.span.end < offset
        if child.span.start <= offset <= child.span.end:
            yield from _locals(child, offset)
        elif isinstance(bare := ast.without_attributes(child), ast.Let) and bare.span.end < offset:
            yield from _names(bare.pattern)
        elif isinstance(child, ast.Function) and isinstance(node, ast.Block) and has_ended:
            yield child.name


def _names(node: ast.Node) -> Iterator[ast.Name]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
