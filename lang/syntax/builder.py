"""Makes the node for each rule of the grammar.

A method is named after its rule, and takes the rule's span and then its parts. Where the grammar
lets more through than the language allows, the method reports it and gives an `Invalid`.
"""

from __future__ import annotations

import re
from dataclasses import replace
from fractions import Fraction
from typing import Any, cast

from klc.lang.source import Span
from klc.lang.syntax import ast
from klc.lang.syntax.faults import SyntaxErrors
from klc.lang.syntax.lexer import Token
from klc.lang.syntax.literals import LiteralError, number_value, string_value
from klc.lang.syntax.salvage import invalid_node

# Rules whose parts are the fields of their node, and rules whose parts are its one tuple.
_FIELDS: dict[str, type[ast.Node]] = {
    "import_module": ast.Import,
    "const_parameter": ast.ConstParameter,
    "function_parameter": ast.FunctionParameter,
    "function_type": ast.FunctionType,
    "if_statement": ast.If,
    "while_loop": ast.While,
    "break_loop": ast.Break,
    "continue_loop": ast.Continue,
    "return_value": ast.Return,
    "assertion": ast.Assert,
    "range_between": ast.Range,
    "slice_between": ast.Slice,
    "named_argument": ast.Argument,
    "member": ast.Member,
}
_ITEMS: dict[str, type[ast.Node]] = {
    "module": ast.Module,
    "block": ast.Block,
    "fields": ast.Fields,
    "tuple_type": ast.TupleType,
    "tuple_pattern": ast.TuplePattern,
    "run_pattern": ast.RunPattern,
    "tuple_literal": ast.Tuple,
    "list_literal": ast.List,
}


class NodeBuilder:
    def __init__(self, faults: SyntaxErrors) -> None:
        self._faults = faults

    def build(self, rule: str, span: Span, parts: list[Any]) -> object:
        if rule in _FIELDS:
            return _FIELDS[rule](*parts, span=span)
        if rule in _ITEMS:
            return cast(Any, _ITEMS[rule])(tuple(parts), span=span)
        return getattr(self, rule)(span, *parts)

    def _refuse(self, span: Span, message: str, hint: str) -> ast.Invalid:
        self._faults.report(span, message, hint)
        return invalid_node(span)

    # Plumbing

    def items(self, span: Span, *items: object) -> tuple[object, ...]:
        return items

    def optional(self, span: Span, item: object = None) -> object:
        return item

    group = optional

    def spelling(self, span: Span, token: Token) -> str:
        return token.kind

    def invalid(self, span: Span, *parts: object) -> ast.Invalid:
        return invalid_node(span)

    def skipped(self, span: Span, *parts: object) -> ast.Invalid:
        return invalid_node(span, declares=True)

    # Declarations

    def import_names(self, span: Span, module: ast.Name, *names: ast.Name) -> ast.FromImport:
        return ast.FromImport(module, names, span=span)

    def constant(self, span: Span, name: ast.Name, type: ast.Type, value: ast.Expr) -> ast.Const:
        return ast.Const(name, type, value, _documentation(span), span=span)

    def alias(self, span: Span, name: ast.Name, *choices: ast.Type) -> ast.Alias:
        return ast.Alias(name, choices, _documentation(span), span=span)

    def struct(self, span: Span, *parts: Any) -> ast.Decl:
        node = ast.Struct(*parts, span=span)
        if not all(isinstance(each, ast.Parameter) for each in node.fields.items):
            return replace(invalid_node(span), binds=(node.name,))
        for generic in node.generics:
            if isinstance(generic, ast.FunctionParameter):
                hint = "pass the function beside the record"
                self._faults.report(generic.span, "a record holds no function", hint)
        return replace(node, doc=_documentation(span))

    def function(self, span: Span, *parts: Any) -> ast.Function:
        return replace(ast.Function(*parts, span=span), doc=_documentation(span))

    def kernel(self, span: Span, *parts: Any) -> ast.Kernel:
        name, generics, parameters, results, requires, body = parts
        for result in results or ():
            if result.mutable or result.default:
                hint = "write just `name: type`; a result is writable, and starts as zeros"
                self._faults.report(result.span, "a result takes no `mut` and no default", hint)
        doc = _documentation(span)
        return ast.Kernel(
            name, generics, parameters, results or (), requires, body, (), doc, span=span
        )

    def derived_kernel(self, span: Span, name: ast.Name, value: ast.Expr) -> ast.Decl:
        match value:
            case ast.Call(ast.Name("gradient"), (), [ast.Argument(None, of), *options]) if (
                isinstance(of, ast.Name)
                or (isinstance(of, ast.Member) and isinstance(of.base, ast.Name))
            ):
                if not options:
                    return ast.Gradient(name, of, None, _documentation(span), span=span)
                option, chosen = options[0].name, options[0].value
                items = chosen.items if isinstance(chosen, ast.Tuple) else (chosen,)
                names = tuple(each for each in items if isinstance(each, ast.Name))
                is_wrt = len(options) == 1 and option is not None and option.name == "wrt"
                if is_wrt and names and names == items:
                    return ast.Gradient(name, of, names, _documentation(span), span=span)
        if not isinstance(value, ast.Invalid):
            hint = "write `gradient(k)`, `gradient(k, wrt = x)` or `gradient(k, wrt = (x, w))`"
            self._faults.report(value.span, "only a gradient can define a kernel with `=`", hint)
        return replace(invalid_node(span), binds=(name,))

    def test(self, span: Span, name: ast.String, body: ast.Block) -> ast.Test:
        return ast.Test(name, body, (), _documentation(span), span=span)

    def attribute(
        self, span: Span, name: ast.Name, arguments: tuple[ast.Argument, ...] | None
    ) -> ast.Attribute:
        return ast.Attribute(name, arguments or (), span=span)

    def attributed_declaration(
        self, span: Span, attribute: ast.Attribute, declaration: ast.Decl
    ) -> ast.Decl:
        if isinstance(declaration, ast.Function | ast.Kernel | ast.Test):
            doc = "\n".join(filter(None, (_documentation(span), declaration.doc)))
            return replace(declaration, attributes=(attribute, *declaration.attributes), doc=doc)
        if not isinstance(declaration, ast.Invalid):
            message = "an import, a constant or a type takes no attribute"
            if isinstance(declaration, ast.Gradient):
                message = "a gradient has the attributes of its kernel, and takes no others"
            self._faults.report(attribute.span, message, "remove it")
        return declaration

    def type_parameter(self, span: Span, name: ast.Name, *choices: ast.Type) -> ast.TypeParameter:
        return ast.TypeParameter(name, choices, span=span)

    def parameter(
        self, span: Span, name: ast.Name, type: ast.Type, default: ast.Expr | None
    ) -> ast.Parameter:
        return ast.Parameter(name, type, False, default, span=span)

    def mutable_parameter(self, span: Span, *parts: Any) -> ast.Parameter:
        return replace(self.parameter(span, *parts), mutable=True)

    # Types

    def applied_type(self, span: Span, name: ast.Name, element: ast.Type) -> ast.Type:
        if name.name in ("wide", "real"):
            return ast.DerivedType("wide" if name.name == "wide" else "real", element, span=span)
        if name.name == "atomic":
            return self._refuse(span, "`atomic` takes square brackets", "write `atomic[T]`")
        return self._refuse(span, "a shape goes in square brackets", "write it as in `f32[M, N]`")

    def generic_type(self, span: Span, base: ast.Type, *generics: ast.Argument) -> ast.Type:
        return ast.GenericType(base, generics, span=span)

    def batch(self, span: Span, name: ast.Name) -> ast.Argument:
        # An `Argument` is no expression, so `shaped_type` can tell it from an extent.
        return ast.Argument(None, name, span=span)

    def shaped_type(self, span: Span, element: ast.Type, *extents: Any) -> ast.Type:
        if isinstance(element, ast.Name) and element.name == "atomic":
            return self._atomic_type(span, extents)
        if isinstance(element, ast.TensorType):
            return self._refuse(span, "a shape has one pair of brackets", "write `f32[M, N]`")
        batch = None
        if extents and isinstance(extents[0], ast.Argument):
            batch, extents = cast(ast.Name, extents[0].value), extents[1:]
        for extent in extents:
            if isinstance(extent, ast.Argument):
                hint = "a shape has at most one starred name, as in `f32[*B, N]`"
                return self._refuse(extent.span, "a starred name must come first", hint)
        return ast.TensorType(element, batch, extents, span=span)

    def _atomic_type(self, span: Span, inside: tuple[ast.Expr, ...]) -> ast.Type:
        match inside:
            case [ast.Name() as element]:
                return ast.AtomicType(element, span=span)
            case [
                ast.Call(
                    ast.Name("wide" | "real") as name, (), [ast.Argument(None, ast.Name() as of)]
                )
            ]:
                return ast.AtomicType(self.applied_type(inside[0].span, name, of), span=span)
        hint = "the shape comes after it, as in `atomic[u32][256]`"
        return self._refuse(span, "`atomic[...]` holds one element type", hint)

    # Statements

    def attributed_statement(self, span: Span, attribute: ast.Attribute, node: ast.Stmt) -> object:
        if isinstance(node, ast.Function):
            return self.attributed_declaration(span, attribute, node)
        return ast.Attributed(attribute, node, span=span)

    def let(self, span: Span, pattern: ast.Pattern, type: ast.Type, value: ast.Expr) -> ast.Let:
        return ast.Let(False, self._without_runs(pattern), type, value, span=span)

    def var(self, span: Span, *parts: Any) -> ast.Let:
        return replace(self.let(span, *parts), mutable=True)

    def assign(self, span: Span, target: ast.Expr, spelling: str, value: ast.Expr) -> ast.Assign:
        operator = cast(ast.BinaryOperator | None, spelling.removesuffix("=") or None)
        return ast.Assign(target, operator, value, span=span)

    def call_statement(self, span: Span, value: ast.Expr) -> ast.Stmt:
        hint = "bind it with `let`, or assign it; only a call may stand alone"
        match value:
            case ast.Call():
                return ast.CallStatement(value, span=span)
            case ast.Invalid():
                return value
            case ast.Name("pass"):
                return self._refuse(span, "KL has no `pass`", "remove it: a body may be empty")
            case ast.Compare(["=="]):
                hint = "`==` compares; to assign, write `=`"
            case ast.Unary("+" | "-" as sign, ast.Unary(inner, operand)) if sign == inner:
                hint = f"write `{operand.span.text} {sign}= 1`"
                return self._refuse(span, f"KL has no `{sign * 2}`", hint)
        return self._refuse(span, "this value is not used", hint)

    def otherwise(self, span: Span, branch: ast.Block | ast.If | None = None) -> ast.Block | None:
        return ast.Block((branch,), span=branch.span) if isinstance(branch, ast.If) else branch

    def for_loop(self, span: Span, pattern: ast.Pattern, *rest: Any) -> ast.For:
        return ast.For(self._without_runs(pattern), *rest, span=span)

    def parallel_loop(self, span: Span, *parts: Any) -> ast.ParallelLoop:
        loop = ast.ParallelLoop(*parts, span=span)
        if loop.kind == "sweep":
            return loop
        if loop.at:
            self._faults.report(loop.at.span, "only a `sweep` takes `at`", "remove it")
        return replace(loop, pattern=self._without_runs(loop.pattern), at=None)

    def _without_runs(self, pattern: ast.Pattern) -> ast.Pattern:
        match pattern:
            case ast.RunPattern(names):
                hint = f"write `({', '.join(name.name for name in names)})`"
                self._faults.report(pattern.span, "only a `sweep` unpacks with brackets", hint)
                return ast.TuplePattern(names, span=pattern.span)
            case ast.TuplePattern(items):
                return replace(pattern, items=tuple(map(self._without_runs, items)))
        return pattern

    # Expressions

    def name(self, span: Span, token: Token) -> ast.Name:
        return ast.Name(token.text, span=span)

    def number(self, span: Span, token: Token) -> ast.Expr:
        try:
            if imaginary := re.fullmatch(r"([0-9_.eE+-]*[0-9])j", token.text):
                return ast.Imaginary(Fraction(number_value(imaginary[1])), span=span)
            value = number_value(token.text)
        except LiteralError as error:
            return self._refuse(span, *error.args)
        return ast.Int(value, span=span) if isinstance(value, int) else ast.Float(value, span=span)

    def string(self, span: Span, token: Token) -> ast.String:
        try:
            return ast.String(string_value(token.text), span=span)
        except LiteralError as error:
            self._faults.report(span, *error.args)
            return ast.String(token.text[1:-1], span=span)

    def true(self, span: Span) -> ast.Bool:
        return ast.Bool(True, span=span)

    def false(self, span: Span) -> ast.Bool:
        return ast.Bool(False, span=span)

    def unary(self, span: Span, operator: Token, operand: ast.Expr) -> ast.Unary:
        return ast.Unary(cast(ast.UnaryOperator, operator.kind), operand, span=span)

    def binary(self, span: Span, left: ast.Expr, operator: Token, right: ast.Expr) -> ast.Binary:
        return ast.Binary(cast(ast.BinaryOperator, operator.kind), left, right, span=span)

    def logical(self, span: Span, left: ast.Expr, operator: Token, right: ast.Expr) -> ast.Logical:
        return ast.Logical("and" if operator.kind == "and" else "or", left, right, span=span)

    def comparison(self, span: Span, *parts: Any) -> ast.Compare:
        return ast.Compare(parts[1::2], parts[::2], span=span)

    def is_none(self, span: Span, operand: ast.Expr, other: ast.Name) -> ast.Expr:
        if other.name != "None":
            return self._refuse(span, "`is` compares only with `None`", "write `==` or `!=`")
        return ast.IsNone(operand, False, span=span)

    def is_not_none(self, span: Span, *parts: Any) -> ast.Expr:
        test = self.is_none(span, *parts)
        return replace(test, is_negated=True) if isinstance(test, ast.IsNone) else test

    def conditional(
        self, span: Span, then: ast.Expr, condition: ast.Expr, otherwise: ast.Expr
    ) -> ast.Conditional:
        return ast.Conditional(condition, then, otherwise, span=span)

    def comprehension(
        self, span: Span, element: ast.Expr, pattern: ast.Pattern, domain: ast.Expr
    ) -> ast.Comprehension:
        return ast.Comprehension(element, self._without_runs(pattern), domain, span=span)

    def tuple_item(self, span: Span, base: ast.Expr, position: Token) -> ast.Expr:
        if not re.fullmatch("[0-9]{1,9}", position.text):
            return self._refuse(span, "this is not a position in a tuple", "write it as in `p.0`")
        return ast.TupleItem(base, int(position.text), span=span)

    def arguments(self, span: Span, *items: ast.Expr | ast.Argument) -> tuple[ast.Argument, ...]:
        arguments: list[ast.Argument] = []
        for item in items:
            if isinstance(item, ast.Argument):
                arguments.append(item)
            elif arguments and arguments[-1].name:
                message = "an argument without a name follows one with a name"
                invalid = self._refuse(item.span, message, "name it too, or move it forward")
                return (ast.Argument(None, invalid, span=span),)
            else:
                arguments.append(ast.Argument(None, item, span=item.span))
        return tuple(arguments)

    def call(self, span: Span, callee: ast.Expr, arguments: tuple[ast.Argument, ...]) -> ast.Expr:
        if any(isinstance(argument.value, ast.Invalid) for argument in arguments):
            return invalid_node(span)
        return ast.Call(callee, (), arguments, span=span)

    def generic_call(self, span: Span, callee: ast.Expr, *parts: Any) -> ast.Expr:
        call = self.call(span, callee, parts[-1])
        return replace(call, generics=parts[:-1]) if isinstance(call, ast.Call) else call

    def index(self, span: Span, base: ast.Expr, *subscripts: ast.Subscript) -> ast.Index:
        items = tuple(
            ast.NewAxis(span=item.span)
            if isinstance(item, ast.Name) and item.name == "None"
            else item
            for item in subscripts
        )
        return ast.Index(base, items, span=span)


def _documentation(declaration: Span) -> str:
    """The comment lines just above a declaration that starts its line."""
    text, start = declaration.source.text, declaration.start
    while start and text[start - 1] in " \t":
        start -= 1
    lines = []
    while start and text[start - 1] == "\n":
        end, start = start - 1, text.rfind("\n", 0, start - 1) + 1
        line = text[start:end].strip()
        if not line.startswith("#"):
            break
        lines.append(line[1:].removeprefix(" "))
    return "\n".join(reversed(lines))
