"""The faults that the command reports as one line, with no traceback."""


class InputError(Exception):
    """A fault in what the user supplied."""
