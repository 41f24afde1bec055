"""The errors that callers act on."""

RUN_REMEDY = "Check the export and --seq-len, or use --method rtn --no-validate, which never runs it."
GPU_REMEDY = "Install shardquant's `gpu` extra and a CUDA 13 driver there, or use --device cpu."


class InputError(Exception):
    """The model, data or settings cannot be used. The message names the cause and the remedy."""


class RefusedError(InputError):
    """The runtime cannot run the model on these inputs."""


class NotFiniteError(Exception):
    """It says which sample made which activation so. Whether a weight is to blame is not yet known."""


class DamagedError(Exception):
    """A checkpoint does not match its checksum. The argument is the file's name."""
