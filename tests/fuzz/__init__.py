"""Differential testing: random well-typed programs, on every device, against NumPy.

`generator` draws a program as a `tree`, which prints itself as KL and evaluates itself with NumPy.
Neither imports anything of klc, so the two sides share no code. A `trial` compares them.
"""
