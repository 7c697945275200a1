"""Loads native code into this process, and calls it."""
