"""Blocks a loop of matrix products into a grid of products of tiles."""
