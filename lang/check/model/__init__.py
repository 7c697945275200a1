"""What the rest of the checker works with: items, scopes, modules and the wording of faults."""
