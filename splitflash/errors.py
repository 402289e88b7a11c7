"""Errors that a person can mend. Each reaches them as one message, without a traceback."""


class SetupError(Exception):
    """A setting, a file or the machine stands in the way of starting. The exit status is 2."""
