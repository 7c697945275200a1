"""The built-in functions, one family to a module. `table` gathers them."""
