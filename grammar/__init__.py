"""The grammar of KL, for the parser and for editors."""
