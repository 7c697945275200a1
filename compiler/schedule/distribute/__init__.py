"""Who does what: rewrites tensor IR into grids of groups and loops of lanes."""
