"""Where native code comes from: sources, the disk cache and `.klm` modules."""
