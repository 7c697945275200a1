"""`python -m klc.cli` is `klc`."""

from klc.cli.main import main

main()
