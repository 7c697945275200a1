"""The values of arguments and results, as text and as files."""
