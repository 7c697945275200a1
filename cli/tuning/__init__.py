"""`klc tune`. A candidate is the source with other `@schedule` lines, so what is timed is what is
written.
"""
