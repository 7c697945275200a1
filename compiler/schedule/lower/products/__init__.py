"""Lowers products of tiles: on a CPU's vectors, and on each unit of a GPU."""
