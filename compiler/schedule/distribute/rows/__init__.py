"""Blocks a loop whose iterations multiply by the same matrices, as attention's do.

Each iteration is a *row*. It loops over its *keys*: a slice of some tensors that the rows share.
A *score* is a product of a vector of the row's with one of a key's, and a *mixture* is a weighted
sum of the keys' vectors. For a block of rows and a block of keys, each is a product of tiles.
"""
