"""What correct source parses to."""

import ast as python
import json
import random
import subprocess
import sys
from fractions import Fraction

import pytest
from syntax.corpus import FILES

from klc.grammar import table
from klc.lang.imports import LIBRARY_FOLDER, read_source, source_from_text
from klc.lang.syntax import ast
from klc.lang.syntax.dump import dump
from klc.lang.syntax.library import Library
from klc.lang.syntax.parser import parse


def declarations(text):
    module, diagnostics = parse(source_from_text(text))
    assert diagnostics == []
    return module.declarations


def statements(text):
    return declarations(f"kernel k() {{\n{text}\n}}")[0].body.statements


def expression(text):
    return declarations(f"const C = {text}")[0].value


def test_the_shipped_table_is_what_lark_builds_without_conflicts():
    built = table.build_table(table.GRAMMAR_FILE.read_text("utf-8"))
    shipped = json.loads(table.TABLE_FILE.read_text())
    assert shipped == json.loads(json.dumps(built)), "run `python -m klc.grammar`"


def test_a_changed_grammar_takes_effect_at_once(tmp_path, monkeypatch):
    changed = tmp_path / "kl.lark"
    changed.write_text('start: "only"')
    monkeypatch.setattr(table, "GRAMMAR_FILE", changed)
    assert set(table.load_table().states.states[0]) == {"only", "start"}


def test_parsing_imports_nothing_heavy():
    script = (
        "import sys; from klc.lang.source import Source; from klc.lang.syntax.parser import parse;"
        "parse(Source('a.kl', 'const A = 1')); print({'numpy', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def parenthesised(node):
    match node:
        case ast.Name(name):
            return name
        case ast.Unary(operator, operand):
            return f"({operator} {parenthesised(operand)})"
        case ast.Binary(operator, left, right):
            return f"({parenthesised(left)} {operator} {parenthesised(right)})"
        case ast.Logical(operator, left, right):
            # Python keeps `a and b and c` as one node.
            chained = isinstance(left, ast.Logical) and left.operator == operator
            head = parenthesised(left)[1:-1] if chained else parenthesised(left)
            return f"({head} {operator} {parenthesised(right)})"
        case ast.Compare(operators, [first, *rest]):
            links = [
                f"{op} {parenthesised(item)}" for op, item in zip(operators, rest, strict=True)
            ]
            return f"({parenthesised(first)} {' '.join(links)})"
        case ast.Conditional(condition, then, otherwise):
            return "({} if {} else {})".format(*map(parenthesised, (then, condition, otherwise)))


def test_precedence_is_pythons():
    chance = random.Random(0)
    joints = [*"+-*/%@&|^<>", "//", "**", "<<", ">>", "<=", "==", "!=", "if c else"]
    joints += ["and", "or", "and not", "or not"]
    for _ in range(500):
        text = "a"
        for name in "bdefg":
            text += f" {chance.choice(joints)} {chance.choice(['', '', '-', '~', '+'])}{name}"
        ours = parenthesised(expression(text))
        assert python.dump(python.parse(ours)) == python.dump(python.parse(text)), text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0", 0),
        ("1_000", 1000),
        ("0xFF", 255),
        ("0x1e", 30),
        ("18446744073709551616", 2**64),
        ("2.0", Fraction(2)),
        ("0.1", Fraction(1, 10)),
        ("1e-6", Fraction(1, 10**6)),
        ("1.5E+400", Fraction(15 * 10**399)),
        ("0x1.8p3", Fraction(12)),
        ("0x1p-1074", Fraction(1, 2**1074)),
    ],
)
def test_numbers_are_exact(text, value):
    assert (type(expression(text).value), expression(text).value) == (type(value), value)


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("p.0.1", "TupleItem(TupleItem(Name('p'), 0), 1)"),
        ("0x1e+5", "Binary('+', Int(30), Int(5))"),
        ("(1..M - 1,)", "Tuple((Range(Int(1), Binary('-', Name('M'), Int(1)), None),))"),
        ("(p.0..2)", "Range(TupleItem(Name('p'), 0), Int(2), None)"),
        ("(_a)", "Name('_a')"),
        ("x[::2, None,]", "Index(Name('x'), (Slice(None, None, Int(2)), NewAxis()))"),
        ("f[R = 2]()", "Call(Name('f'), (Argument(Name('R'), Int(2)),), ())"),
        ("[j for j in N]", "Comprehension(Name('j'), Name('j'), Name('N'))"),
        (r'"a\"\\\n # b"', r"""String('a"\\\n # b')"""),
        ("(a\n  // b)", "Binary('//', Name('a'), Name('b'))"),
    ],
)
def test_expressions(text, tree):
    assert repr(expression(text)) == tree


def test_words_are_keywords_only_in_their_place():
    loop, *rest = statements(
        "sweep at in simd..step step step simd simd at at { }\ntest = 1\nrequires = step\nelif = 2"
    )
    assert repr(loop.domain) == "Range(Name('simd'), Name('step'), Name('step'))"
    assert (loop.pattern.name, loop.simd.name, loop.at.name) == ("at", "simd", "at")
    assert [statement.target.name for statement in rest] == ["test", "requires", "elif"]


def test_where_a_newline_does_not_end_a_statement():
    tall = """
        kernel k(
            x: f32[N],  # the input
        )
            -> (y: f32[N])
            # why
            requires N > 0, {
            if N > 1 { y = (x
                - 1) }

            else { ;; y = x; }
        }"""
    flat = "kernel k(x: f32[N]) -> (y: f32[N]) requires N > 0 { if N > 1 { y = x - 1 } else { y = x } }"  # noqa: E501
    assert repr(declarations(tall)) == repr(declarations(flat))


def test_indentation_means_nothing_to_a_correct_program():
    ragged = "  kernel k() {\nif a {\n        f()\n    g()\n      }\nh()\n     }"
    assert repr(declarations(ragged)) == repr(declarations("kernel k() { if a { f(); g() }; h() }"))


def test_types():
    (function,) = declarations("fn f(a: atomic[wide(T)][*B, 2], b: (f32, (i8)), c: f32[]) { }")
    assert [repr(parameter.type) for parameter in function.parameters] == [
        "TensorType(AtomicType(DerivedType('wide', Name('T'))), Name('B'), (Int(2),))",
        "TupleType((Name('f32'), Name('i8')))",
        "TensorType(Name('f32'), None, ())",
    ]


def test_documentation_is_the_comment_just_above():
    text = "# Loose.\n\n# One.\n#\n#   Two.\n@fast\nfn f() { }  # Aside.\nconst A = 1; const B = 2"
    assert [node.doc for node in declarations(text)] == ["One.\n\n  Two.", "", ""]


def test_spans_cover_what_was_written():
    (statement,) = statements("y[i, :] = (a + b) * c  # note")
    assert statement.span.text == "y[i, :] = (a + b) * c"
    assert statement.target.subscripts[1].span.text == ":"
    assert (statement.value.span.text, statement.value.left.span.text) == ("(a + b) * c", "a + b")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_our_programs_parse(path):
    module, diagnostics = parse(read_source(path))
    assert diagnostics == []
    assert not any(isinstance(node, ast.Invalid) for node in ast.walk(module))


def test_a_library_parsed_on_demand_is_the_library_parsed_whole():
    def spelled_out(nodes):
        return [(repr(node), [inner.span for inner in ast.walk(node)]) for node in nodes]

    for path in LIBRARY_FOLDER.glob("*.kl"):
        source = read_source(path)
        library = Library(source)
        found = sorted([*library.imports, *library.values()], key=lambda node: node.span.start)
        whole = [node for node in parse(source)[0].declarations if not isinstance(node, ast.Test)]
        assert spelled_out(found) == spelled_out(whole)


def test_a_library_parses_only_what_is_asked_for():
    library = Library(source_from_text("fn broken(\n\n# Doc.\n@fast\n# More.\nfn good() { }\n"))
    assert list(library) == ["broken", "good"]
    assert (library["good"].doc, library["good"].span.line) == ("Doc.\nMore.", 6)


def test_dump():
    assert dump(parse(source_from_text("# Half.\nconst H: f32 = -0.5"))[0]) == (
        "Module\n"
        "  declarations: Const doc='Half.'\n"
        "    name: Name name='H'\n"
        "    type: Name name='f32'\n"
        "    value: Unary operator='-'\n"
        "      operand: Float value=1/2\n"
    )
