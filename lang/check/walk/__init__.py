"""The walk over statements and expressions. Its modules recurse as the grammar does, so they
import one another; no other package of the checker has a cycle.
"""
