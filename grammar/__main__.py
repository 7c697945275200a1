"""`python -m klc.grammar` writes the parse table of kl.lark to kl.json."""

import json

from klc.grammar.table import GRAMMAR_FILE, TABLE_FILE, build_table

table = build_table(GRAMMAR_FILE.read_text("utf-8"))
TABLE_FILE.write_text(json.dumps(table._asdict(), separators=(",", ":")) + "\n", "utf-8")
