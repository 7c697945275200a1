"""The `klc` command and the language server."""
