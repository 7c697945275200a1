"""The standard library, written in KL."""
