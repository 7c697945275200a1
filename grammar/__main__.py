"""`python -m klc.grammar` writes the files that derive from the grammar."""

import json

from klc.grammar.patterns import textmate_grammar
from klc.grammar.table import GRAMMAR_FILE, TABLE_FILE, build_table

table = build_table(GRAMMAR_FILE.read_text("utf-8"))
TABLE_FILE.write_text(json.dumps(table, separators=(",", ":")) + "\n", "utf-8")

textmate_file = GRAMMAR_FILE.parent / "vscode" / "kl.tmLanguage.json"
textmate_file.write_text(json.dumps(textmate_grammar(), indent=2) + "\n", "utf-8")
