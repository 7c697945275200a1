"""Where native code comes from: sources, cached variants and `.klm` modules."""
