"""How the iterations of one grid fall on threads, lanes and registers."""
