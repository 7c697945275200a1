"""From tensor IR to machine code."""
