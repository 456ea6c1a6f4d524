"""The faults that the command reports as one line, with no traceback."""


class InputError(Exception):
    """A fault in what the user supplied."""


class OutputError(Exception):
    """Not an OSError, which argparse would pass over and a subcommand would blame on its input."""
