"""Defines the errors that a user can mend, which are shown as one message without a traceback."""


class SetupError(Exception):
    """A setting, a file or the machine prevents a start. The command exits with status 2."""


class OutOfGpuMemoryError(SetupError):
    """A worker does not fit its GPU."""
