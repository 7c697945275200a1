"""Rewrites of tensor IR that hold for every target."""
