"""The errors that callers act on."""

RUN_REMEDY = "Check the export and --seq-len, or use --method rtn --no-validate, which never runs it."
FEED_REMEDY = "It cannot be calibrated or validated. Use --method rtn --no-validate."
GPU_REMEDY = "Install shardquant's `gpu` extra and a CUDA 13 driver there, or use --device cpu."


class InputError(Exception):
    """The model, data or settings cannot be used. The message names the cause and the remedy."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        """A `remedy` is given apart where only `quantize` has it, and other commands meet the same problem."""
        super().__init__(*filter(None, (problem, remedy)))
        self.problem = problem

    def __str__(self) -> str:
        return " ".join(self.args)


class RefusedError(InputError):
    """The runtime cannot run the model on these inputs."""


class NotFiniteError(Exception):
    """It says which sample made which activation so. Whether a weight is to blame is not yet known."""


class DamagedError(Exception):
    """A stored file does not match its checksum. The argument is the file's name."""
