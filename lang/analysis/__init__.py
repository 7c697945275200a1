"""Questions about tensor IR, and the language rules that rest on the answers."""
