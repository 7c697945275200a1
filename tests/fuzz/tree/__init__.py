"""The nodes of a random program. Each prints itself as KL and evaluates itself with NumPy."""
