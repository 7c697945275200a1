"""Differential testing: random well-typed programs, on every device, against NumPy.

A program is a tree (`expressions`, `statements`) that prints itself as KL and evaluates itself with
NumPy. The tree imports nothing of klc, so the two sides share no code.
"""
