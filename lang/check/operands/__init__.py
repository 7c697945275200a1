"""IR for scalars and tensors that are already evaluated. Nothing here reads an expression."""
