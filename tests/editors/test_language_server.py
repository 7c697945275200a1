"""`klc lsp`, driven by a real client over standard input and output."""

import asyncio
import collections
import sys

import pytest
from lsprotocol import types
from pygls.lsp.client import LanguageClient

MAIN = """\
import nn
from helpers import double

# Softens each row.
kernel soften(x: f32[M, N]) -> (y: f32[M, N]) {
    parallel i in M {
        let row = double(x[i, :])
        print("😀\f😀", row[0]); y[i, :] = nn.gelu(row) + exp(row)
    }
}
"""
HELPERS = "# Twice as much.\nfn double(v: f32) -> f32 {\n    return 2 * v\n}\n"


def position(text, after):
    """The place in `text` just past `after`, in UTF-16 units."""
    *lines, last = text[: text.index(after) + len(after)].split("\n")
    return types.Position(len(lines), len(last.encode("utf-16-le")) // 2)


class Editor:
    def __init__(self, folder):
        self.folder = folder
        self.loop = asyncio.new_event_loop()
        self.client = LanguageClient("test", "0")
        self.texts = {}
        self.version = 0
        self.published = collections.defaultdict(asyncio.Queue)

        @self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def receive(params):
            self.published[params.uri].put_nowait(params)

        self.wait(self.client.start_io(sys.executable, "-m", "klc.cli", "lsp"))
        options = {"includeDirs": ["shared"]}
        capabilities = types.ClientCapabilities()
        hello = types.InitializeParams(
            capabilities, root_uri=folder.as_uri(), initialization_options=options
        )
        self.wait(self.client.initialize_async(hello))
        self.client.initialized(types.InitializedParams())

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, 30))

    def file(self, name):
        return types.TextDocumentIdentifier((self.folder / name).as_uri())

    def write(self, name, text):
        """Opens or edits a file without saving it, and gives its diagnostics."""
        uri = self.file(name).uri
        self.version += 1
        if name in self.texts:
            edited = types.VersionedTextDocumentIdentifier(self.version, uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(
                types.DidChangeTextDocumentParams(edited, [change])
            )
        else:
            item = types.TextDocumentItem(uri, "kl", self.version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        self.texts[name] = text
        return self.await_diagnostics(name, lambda found: found.version == self.version)

    def close(self, name):
        del self.texts[name]
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self.file(name)))
        return self.await_diagnostics(name, lambda found: found.version is None)

    def await_diagnostics(self, name, wanted):
        while not wanted(found := self.wait(self.published[self.file(name).uri].get())):
            pass
        return list(found.diagnostics)

    def ask(self, request, params, after):
        place = params(self.file("main.kl"), position(self.texts["main.kl"], after))
        return self.wait(getattr(self.client, f"text_document_{request}_async")(place))

    def quit(self):
        self.wait(self.client.shutdown_async(None))
        self.client.exit(None)
        self.wait(self.client.stop())
        self.loop.close()


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my kernels é")
    (folder / "shared").mkdir()
    (folder / "shared" / "helpers.kl").write_text(HELPERS)
    editor = Editor(folder)
    yield editor
    editor.quit()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_diagnostics_follow_the_typing(editor, newline):
    wrong = MAIN.replace("exp(row)", "exp(rows)").replace("\n", newline)
    (error,) = editor.write("main.kl", wrong)
    assert error.range == types.Range(position(wrong, "exp("), position(wrong, "exp(rows"))
    assert (error.code, error.severity) == ("unknown-name", types.DiagnosticSeverity.Error)
    assert "`row`" in error.message
    assert editor.write("main.kl", MAIN) == []


def test_an_unsaved_import_counts(editor):
    editor.write("main.kl", MAIN)
    assert editor.write("shared/helpers.kl", HELPERS.replace("2 * v", "2 * w"))
    (error,) = editor.await_diagnostics("main.kl", lambda found: found.diagnostics)
    assert error.message.startswith("in helpers.kl: ")
    assert error.related_information[0].location.uri == editor.file("shared/helpers.kl").uri
    assert editor.close("shared/helpers.kl") == []
    assert editor.write("main.kl", MAIN) == []


@pytest.mark.parametrize(
    ("after", "shown"),
    [
        ("gelu(r", ["f32[N]"]),
        ("let r", ["f32[N]"]),
        ("double(x", ["f32[M, N]"]),
        ("= dou", ["fn double(v: f32) -> f32", "Twice as much."]),
        ("kernel so", ["kernel soften(", "Softens each row."]),
        ("nn.ge", ["fn gelu"]),
        ("+ ex", ["fn exp"]),
    ],
)
def test_hover(editor, after, shown):
    editor.write("main.kl", MAIN)
    text = editor.ask("hover", types.HoverParams, after).contents.value
    assert all(part in text for part in shown), text


def test_go_to_definition(editor):
    editor.write("main.kl", MAIN)
    local = editor.ask("definition", types.DefinitionParams, "exp(r")
    assert (local.uri, local.range.start) == (editor.file("main.kl").uri, position(MAIN, "let "))
    imported = editor.ask("definition", types.DefinitionParams, "= dou")
    assert imported.uri == editor.file("shared/helpers.kl").uri
    assert imported.range.start == position(HELPERS, "fn ")
    assert editor.ask("definition", types.DefinitionParams, "nn.ge").uri.endswith("/nn.kl")
    assert editor.ask("definition", types.DefinitionParams, "# Soft") is None


@pytest.mark.parametrize(
    ("typed", "offered", "withheld"),
    [
        ("y[i] = r", {"row", "i", "x", "M", "double", "rsqrt", "reshape", "return"}, {"later"}),
        ("y[i] = f(nn.", {"gelu", "softmax"}, {"row", "exp"}),
        ("let n = row.", {"shape", "size"}, {"row"}),
        ("# r", set(), {"row"}),
    ],
)
def test_completion_in_unfinished_code(editor, typed, offered, withheld):
    editor.write("main.kl", MAIN.replace("print(", f"{typed}\n        let later = 1; print("))
    labels = {item.label for item in editor.ask("completion", types.CompletionParams, f"  {typed}")}
    assert offered <= labels
    assert not withheld & labels


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("@sch", "schedule"),
        ("@schedule(when = min(M, N) > 4, th", "threads"),
        ('@schedule(target = "cpu", mapping = "', "lanes"),
    ],
)
def test_completion_of_a_schedule(editor, typed, offered):
    editor.write("main.kl", MAIN.replace("parallel", f"{typed}\n    parallel"))
    labels = {item.label for item in editor.ask("completion", types.CompletionParams, f"  {typed}")}
    assert offered in labels and "exp" not in labels


def test_formatting(editor):
    def edits(text):
        editor.write("main.kl", text)
        params = types.DocumentFormattingParams(
            editor.file("main.kl"), types.FormattingOptions(4, True)
        )
        return list(editor.wait(editor.client.text_document_formatting_async(params)))

    whole = types.Range(types.Position(0, 0), position(MAIN, MAIN))
    assert edits(MAIN.replace("    ", "\t")) == [types.TextEdit(whole, MAIN)]
    assert edits(MAIN) == []
    assert edits("kernel k( {") == []
