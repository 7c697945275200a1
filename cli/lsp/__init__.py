"""The language server."""

from klc.cli.lsp.server import serve

__all__ = ["serve"]
