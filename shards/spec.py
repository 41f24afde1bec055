"""What a worker is told about its shard: plain data that holds references to weights, not weights."""

from dataclasses import dataclass, field
from typing import Literal

from algorithms.grid import Grid
from shards.tensors import Stored

Form = Literal["nbits", "qdq"]


@dataclass(frozen=True)
class Weight:
    """A matrix to quantize. It multiplies K input channels into N columns, and is stored `[N, K]` if `transposed`."""

    tensor: Stored
    transposed: bool
    grid: Grid
    form: Form = "nbits"
    experts: int = 0  # of an MoE node, whose matrices are stacked into this one

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def k(self) -> int:
        return self.tensor.shape[self.transposed]

    @property
    def n(self) -> int:
        return self.tensor.shape[not self.transposed]


@dataclass(frozen=True)
class Site:
    """One activation and the weights that only it multiplies.

    Equalization divides the activation by a gain per channel. The division is folded into `vectors` (a norm's weight
    and bias) or into the columns of the weight named `producer`; with neither, it is a new Mul.
    """

    activation: str
    weights: tuple[Weight, ...]
    vectors: tuple[Stored, ...] = ()
    producer: str | None = None

    @property
    def k(self) -> int:
        return self.weights[0].k

    @property
    def needs_mul(self) -> bool:
        return not self.vectors and self.producer is None


@dataclass(frozen=True)
class Program:
    """A runnable part of a graph. `proto` declares `tensors` as external, and its `inputs` have no types yet."""

    proto: bytes = field(repr=False)
    tensors: tuple[Stored, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    qdq_level: int = 1  # the accuracy level at which the runtime is to fuse DequantizeLinear


@dataclass(frozen=True)
class Shard:
    """`takes` and `gives` are the activations that cross its two cuts; the last shard gives the model's output."""

    takes: tuple[str, ...]
    gives: tuple[str, ...]
    program: Program
    sites: tuple[Site, ...]
    plain: tuple[Weight, ...]  # rounded without data
    products: tuple[tuple[int, int], ...]  # K and N of every product with a weight, quantized or not
    surveyed: tuple[str, ...] = ()  # values whose largest magnitudes are wanted

    @property
    def has_results(self) -> bool:
        return bool(self.sites or self.plain or self.surveyed)

    @property
    def weights(self) -> list[Weight]:
        return [weight for site in self.sites for weight in site.weights] + list(self.plain)


def result_key(part: str, owner: str) -> str:
    """The name of one solved tensor. Owners are tensors, whose names are unique; node names need not be."""
    return f"{part}:{owner}"
