"""Tensor IR: a kernel with every type known, and its algebra, builder and interpreter."""
