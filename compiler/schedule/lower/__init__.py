"""From grids with layouts to lane IR."""
