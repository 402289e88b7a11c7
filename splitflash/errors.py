"""Defines the error that a user can mend, which is shown as one message without a traceback."""


class SetupError(Exception):
    """A setting, a file or the machine prevents a start. The command exits with status 2."""
