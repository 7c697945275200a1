"""KL from Python."""
