"""The error for anything that the user can put right."""


class InputError(Exception):
    """Bad options or a bad file. The message names the cause, and is shown without a traceback."""
