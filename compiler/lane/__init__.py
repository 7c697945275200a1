"""Lane IR: its operations, the passes over it, and its verifier and printer."""
