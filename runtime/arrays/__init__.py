"""Sees the arrays of any framework as `ArrayView`s, and makes new arrays of the same kind."""
