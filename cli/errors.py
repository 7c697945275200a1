"""The faults that the command line itself finds."""

from klc.lang.errors import Error


class UsageError(Error):
    """The words of the command make no sense together. The exit status is 2."""


class DataError(Error):
    """A value or a data file cannot be read or written as asked. The exit status is 1."""
