"""Answers an editor's requests, and sends it diagnostics whenever typing pauses."""

from __future__ import annotations

import asyncio
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types
from pygls.exceptions import PyglsError
from pygls.lsp.server import LanguageServer
from pygls.workspace import TextDocument

from klc.cli.lsp.completion import completions
from klc.cli.lsp.document import Document
from klc.lang.errors import CompileError
from klc.lang.imports import search_path, source_from_text
from klc.lang.source import Source, Span
from klc.lang.syntax.formatter import format_source

PAUSE_SECONDS = 0.15


class _Server(LanguageServer):
    def __init__(self) -> None:
        super().__init__("klc", version("kl-lang"), types.TextDocumentSyncKind.Full)
        self.include_dirs: list[Path] = []
        self._documents: dict[str, Document] = {}
        self._timer: asyncio.TimerHandle | None = None

    def document(self, uri: str) -> Document:
        if uri not in self._documents:
            source = _source_of(self.workspace.get_text_document(uri))
            codec = self.workspace.position_codec
            self._documents[uri] = Document(uri, source, self._resolve, codec)
        return self._documents[uri]

    def recheck_soon(self) -> None:
        """Any open file may import the one that changed, so all are checked again."""
        self._documents.clear()
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(PAUSE_SECONDS, self._recheck)

    def _recheck(self) -> None:
        for opened in self.workspace.text_documents.values():
            try:
                diagnostics = self.document(opened.uri).diagnostics()
            except Exception as error:
                # No request is waiting that could carry the failure, and other files may be fine.
                self.report_server_error(error, PyglsError)
                continue
            params = types.PublishDiagnosticsParams(opened.uri, diagnostics, opened.version)
            self.text_document_publish_diagnostics(params)

    def _resolve(self, importer: Source, name: str) -> Source | None:
        """Finds a module on disk, but reads it from the editor if it is open there."""
        found = search_path(self.include_dirs)(importer, name)
        for opened in self.workspace.text_documents.values():
            if found and Path(opened.path) == Path(found.path):
                return _source_of(opened)
        return found


def _source_of(opened: TextDocument) -> Source:
    return source_from_text(opened.source, opened.path)


def serve() -> None:
    """Serves one editor over standard input and output, until it says to exit."""
    server = _Server()

    @server.feature(types.INITIALIZE)
    def configure(params: types.InitializeParams) -> None:
        folders = (params.initialization_options or {}).get("includeDirs", ())
        server.include_dirs = [Path(server.workspace.root_path or "", name) for name in folders]

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenTextDocumentParams) -> None:
        server.recheck_soon()

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def changed(params: types.DidChangeTextDocumentParams) -> None:
        server.recheck_soon()

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def saved(params: types.DidSaveTextDocumentParams) -> None:
        server.recheck_soon()

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseTextDocumentParams) -> None:
        nothing = types.PublishDiagnosticsParams(params.text_document.uri, [])
        server.text_document_publish_diagnostics(nothing)
        server.recheck_soon()

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hover(params: types.HoverParams) -> types.Hover | None:
        return server.document(params.text_document.uri).hover(params.position)

    @server.feature(types.TEXT_DOCUMENT_DEFINITION)
    def definition(params: types.DefinitionParams) -> types.Location | None:
        return server.document(params.text_document.uri).definition(params.position)

    @server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(["."]))
    def complete(params: types.CompletionParams) -> list[types.CompletionItem]:
        document = server.document(params.text_document.uri)
        return completions(document.source, document.offset(params.position), document.resolver)

    @server.feature(types.TEXT_DOCUMENT_FORMATTING)
    def format_document(params: types.DocumentFormattingParams) -> list[types.TextEdit]:
        document = server.document(params.text_document.uri)
        source = document.source
        try:
            text = format_source(source)
        except CompileError:
            # The syntax errors are on show already.
            return []
        whole = document.range(Span(source, 0, len(source.text)))
        return [] if text == source.text else [types.TextEdit(whole, text)]

    server.start_io()
