"""The error that users can act on."""


class InputError(Exception):
    """The model, data or settings cannot be used. The message names the cause and the remedy."""
