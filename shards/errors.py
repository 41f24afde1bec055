"""The errors that callers act on."""


class InputError(Exception):
    """The model, data or settings cannot be used. The message names the cause and the remedy."""


class DamagedError(Exception):
    """A checkpoint does not match its checksum. The argument is the file's name."""
