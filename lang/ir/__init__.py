"""Tensor IR: a kernel with every type known and every call inlined."""
