"""Sees the arrays of any framework as `View`s, and makes new arrays of the same kind."""
