"""The `klc` command and the language server.

A command imports NumPy, the parser and the compiler only once it runs, so `klc --help` is quick.
"""
