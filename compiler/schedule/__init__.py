"""From tensor IR to launches of lane IR."""
