"""Whole declarations and files: what is elaborated, with which generics, and what is reported."""
