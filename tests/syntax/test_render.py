"""How a diagnostic is drawn."""

import io
import textwrap
from dataclasses import replace

from rich.console import Console

from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.render import plain_text, render
from klc.lang.source import Source, Span


def find(source, text):
    start = source.text.index(text)
    return Span(source, start, start + len(text))


def drawn(*labels, hint=""):
    return plain_text([Diagnostic("code", "message", labels, hint)])


def test_labels_over_lines_and_files_with_the_call_that_led_there():
    library = Source("lib.kl", "let a = b\nbetween\nf(a,\n" + "  x,\n" * 6 + "  y)\n")
    main = Source("main.kl", "const K = 1\ny = g(x)")
    fault = replace(find(library, "b"), called_from=find(main, "g(x)"))
    call = Span(library, library.text.index("f("), len(library.text) - 1)
    labels = Label(fault, "here"), Label(find(main, "K"), "set"), Label(call, "used")
    assert drawn(*labels, Label(find(library, "a")), hint="cure") == textwrap.dedent("""\
        error[code]: message
          --> lib.kl:1:9
           |
         1 | let a = b
           |     -
           |         ^ here
         2 | between
         3 | f(a,
           | ----
        ...
        10 |   y)
           |   -- used
           |
          --> main.kl:1:7
           |
         1 | const K = 1
           |       - set
           |
        note: this call led there
          --> main.kl:2:5
           |
         2 | y = g(x)
           |     ----
           |
        hint: cure""")


def test_marks_line_up_under_tabs_and_wide_characters():
    source = Source("a.kl", '\tf("漢字", é)')
    assert drawn(Label(find(source, '"漢字"')), Label(find(source, "é"))).split("\n")[3:6] == [
        '1 |     f("漢字", é)',
        "  |       ^^^^^^",
        "  |               -",
    ]


def test_a_long_line_is_cut_around_each_label():
    source = Source("a.kl", "a + " * 9999 + "first" + " + a" * 9999 + " + second")
    lines = drawn(Label(find(source, "first")), Label(find(source, "second"))).split("\n")
    assert max(map(len, lines)) <= 130
    assert lines[3].index("first") == lines[4].index("^^^^^")
    assert lines[5].index("second") == lines[6].index("------")


def test_the_end_of_a_file_and_an_empty_file_can_be_marked():
    assert "2 |\n  | ^" in drawn(Label(Span(Source("a.kl", "f(\n"), 3, 3)))
    assert drawn(Label(Span(Source("a.kl", ""), 0, 0))) == "error[code]: message\n --> a.kl:1:1"


def test_user_text_is_neither_markup_nor_terminal_control():
    text = "[/red][link=x]:smile:\x1b]0;title\x07\u202e\r\ud800"
    source = Source(text, text)
    diagnostic = Diagnostic("code", text, (Label(Span(source, 0, 1), text),), text, "warning")
    terminal = io.StringIO()
    Console(file=terminal, force_terminal=True, no_color=False, color_system="standard").print(
        render(diagnostic), soft_wrap=True
    )
    assert terminal.getvalue().startswith("\x1b[1;33mwarning[code]")
    assert terminal.getvalue().count(r"[/red][link=x]:smile:\x1b]0;title\x07\u202e\r\ud800") == 5
