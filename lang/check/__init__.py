"""From a syntax tree to typed tensor IR."""
