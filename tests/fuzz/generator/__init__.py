"""Draws programs that are well typed, free of races and quick to run."""
