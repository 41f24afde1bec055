"""What a worker is told about its shard: plain data that holds references to weights, not weights."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from algorithms.grids.grid import Grid
from algorithms.grids.linear import Linear
from shards.experts.mixture import Mixture
from shards.tensors import TensorRef

Form = Literal["nbits", "qdq"]
TYPICAL_BITS = 4
FLOAT_RESPONSE = "witness"  # as the work store names what the float weight makes of the gate's probes


@dataclass(frozen=True)
class Weight:
    """A matrix to quantize. It multiplies K input channels into N columns, and is stored `[N, K]` if `transposed`."""

    tensor: TensorRef
    transposed: bool
    grid: Grid
    form: Form = "nbits"
    experts: int = 0  # of an MoE node, whose matrices are stacked into this one
    group: str | None = None  # weights that must have one width share it; None for the head and the token table
    widths: tuple[int, ...] = ()  # that mixed precision may choose from, all of which are solved
    ends: tuple[str, str] = ("", "")  # the input and the output of one node that uses it
    multiplied: bool = True  # False if that node looks tokens up
    linear: Linear | None = None  # its grid in place of `grid`, if it is to meet quantized activations
    kernel: tuple[int, ...] = ()  # the shape of a convolution's weight, which is this matrix `transposed`
    cast_to: np.dtype | None = None  # if the graph casts it before multiplying

    @property
    def float_type(self) -> np.dtype:
        """That of the activations which it multiplies."""
        return self.tensor.dtype if self.cast_to is None else self.cast_to

    @property
    def by_rows(self) -> bool:
        """Whether its `linear` codes are stored `[N, K]`."""
        return bool(self.kernel) or not self.multiplied

    @property
    def label(self) -> str:
        """What its results are stored under."""
        return f"{self.name}@{self.grid.bits}" if self.widths else self.name

    @property
    def variants(self) -> list[Weight]:
        return [*map(self.at, self.widths)] or [self]

    @property
    def typical(self) -> Weight:
        """The candidate by which choices are made for all of them, whichever is used in the end."""
        return self.at(TYPICAL_BITS) if self.widths else self

    def at(self, bits: int) -> Weight:
        return replace(self, grid=replace(self.grid, bits=bits))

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
    vectors: tuple[TensorRef, ...] = ()
    producer: str | None = None
    is_head: bool = False
    is_table: bool = False  # a head that tokens are also looked up in, and that is therefore not equalized
    pool: str | None = None  # for an expert's input, the value that its tokens are picked from

    @property
    def k(self) -> int:
        return self.weights[0].k

    @property
    def needs_mul(self) -> bool:
        return not self.vectors and self.producer is None and not self.is_table

    @property
    def variants(self) -> list[Weight]:
        return [each for weight in self.weights for each in weight.variants]


@dataclass(frozen=True, kw_only=True)
class ExpertSite(Site):
    """An MoE node, with its up and its down projections. Its `activation` is no value's name, but its own."""

    mixture: Mixture


@dataclass(frozen=True)
class Program:
    """A runnable part of a graph. `proto` declares `tensors` as external, and its `inputs` have no types yet."""

    proto: bytes = field(repr=False)
    tensors: tuple[TensorRef, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    qdq_level: int = 1  # the accuracy level at which the runtime is to fuse DequantizeLinear
    mixtures: tuple[Mixture, ...] = ()  # those of its MoE nodes that can be run an expert at a time


@dataclass(frozen=True)
class Shard:
    """`takes` and `gives` are the activations that cross its two cuts; the last shard gives the model's output."""

    takes: tuple[str, ...]
    gives: tuple[str, ...]
    program: Program
    sites: tuple[Site, ...]
    plain: tuple[Weight, ...]  # rounded without data
    products: tuple[tuple[int, int], ...]  # K and N of every product with a weight, quantized or not
    method: str
    peak_tracked: tuple[str, ...] = ()  # values whose largest magnitudes are wanted
    ranged: tuple[str, ...] = ()  # values whose histograms are wanted
    averaged: tuple[Weight, ...] = ()  # one for each input whose channels' means are wanted
    step_bytes: tuple[int, ...] = (0,)  # about what one token takes across the cut after each of its segments
    experts: tuple[ExpertSite, ...] = ()

    @property
    def carried_bytes(self) -> int:
        return self.step_bytes[-1]

    @property
    def is_observed(self) -> bool:
        return bool(self.sites or self.experts or self.peak_tracked or self.ranged or self.averaged)

    @property
    def hessian_sites(self) -> list[Site]:
        """The others are smoothed."""
        return [site for site in self.sites if not site.weights[0].linear]

    @property
    def needs_ranges(self) -> bool:
        return bool(self.ranged or self.averaged) or len(self.hessian_sites) < len(self.sites)

    @property
    def has_results(self) -> bool:
        return self.is_observed or bool(self.plain)

    @property
    def weights(self) -> list[Weight]:
        return [weight for site in (*self.sites, *self.experts) for weight in site.weights] + list(self.plain)


@dataclass(frozen=True)
class Step:
    """One cut to the next, in the sequential schedule. `shard` has the sites of its layer that lie between them."""

    cut: int
    shard: Shard
    prefix: Program  # up to the sites' activations and the `streams`
    streams: dict[str, str]  # the value that a weight's product is added to, if it is


@dataclass
class SolveLog:
    """What solving a shard showed. Errors are relative and squared, and are kept by the weights' labels."""

    tokens: dict[str, int] = field(default_factory=dict)  # that each calibrated weight saw
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)  # that were routed to each of a weight's experts
    rounded: dict[str, str] = field(default_factory=dict)  # weights that were rounded instead, with the reason
    peaks: dict[str, float | None] = field(default_factory=dict)  # of tracked values; None if not a float
    errors: dict[str, float] = field(default_factory=dict)  # on tuning tokens
    rounding_errors: dict[str, float] = field(default_factory=dict)  # of plain rounding, on the same
    predicted: dict[str, float] = field(default_factory=dict)  # on probes, for the gate to check
    seconds: float = 0
    ranges: dict[str, list[float]] = field(default_factory=dict)  # of activations, by value, after any smoothing
    strengths: dict[str, float] = field(default_factory=dict)  # of smoothing
    activation_errors: dict[str, float] = field(default_factory=dict)  # that rounding a smoothed activation adds
    weight_only: dict[str, str] = field(default_factory=dict)  # weights whose activation stays float, with the reason

    def update(self, other: SolveLog) -> None:
        higher = {name: peak for name, peak in self.peaks.items() if (peak or 0) > (other.peaks.get(name) or 0)}
        for name, entries in vars(other).items():
            if isinstance(entries, dict):
                getattr(self, name).update(entries)
        self.peaks |= higher


def result_key(part: str, owner: str) -> str:
    """The name of one solved tensor. Owners are tensors, whose names are unique; node names need not be."""
    return f"{part}:{owner}"
