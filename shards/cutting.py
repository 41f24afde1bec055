"""Cut a graph into shards, by structure alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from shards.experts.mixture import Mixture
from shards.experts.pooling import pool_of
from shards.graph import scale_folding
from shards.graph.activation_widths import activation_widths
from shards.graph.onnx_graph import inputs_of, is_standard, name_of, stored
from shards.graph.subgraph import Extractor
from shards.graph.weight_uses import Use, by_activation, stream_of
from shards.inputs.detect import main_output
from shards.inventory import Inventory
from shards.spec import ExpertSite, Shard, Site, Step
from shards.weights.quantizer import Quantizer

SEQUENCE_MAKERS = ("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitToSequence")
UNCUTTABLE = 10**6


@dataclass
class Segment:
    """The smallest shard: usually one site. It runs from node `start` up to the next segment's."""

    start: int
    uses: list[Use]

    @property
    def signature(self) -> tuple[tuple[int, int], ...]:
        return tuple(use.shape for use in self.uses)

    @property
    def convolves(self) -> bool:
        return any(use.node.op_type == "Conv" for use in self.uses)

    @property
    def strides(self) -> bool:
        return any(max(use.node.attributes.get_ints("strides") or [1]) > 1 for use in self.uses)


class Cutter:
    """Only values that depend on a weight cross a cut. Masks, positions and tables are recomputed where needed."""

    def __init__(
        self,
        model: ir.Model,
        inventory: Inventory,
        quantizer: Quantizer,
        foldable: bool,
        peak_tracked: bool,
        selections: tuple[str, ...],
        solves_experts: bool,
    ) -> None:
        self._inventory, self._quantizer = inventory, quantizer
        self._foldable, self._peak_tracked = foldable, peak_tracked
        self._solves_experts = solves_experts
        self._ranged = quantizer.ranged(model.graph, inventory)
        self._extractor = Extractor(model, selections=selections)
        self._output = name_of(main_output(model.graph))
        self._position = {node: index for index, node in enumerate(model.graph)}
        self._lifetimes = self._find_lifetimes(model.graph)
        self._live_bytes = self._find_live_bytes(model.graph)
        self._segments = self._find_segments()
        self._owner: dict[str, int] = {}
        for index, segment in enumerate(self._segments):
            for use in segment.uses:
                self._owner.setdefault(name_of(use.matrix), index)

    def layers(self) -> list[range]:
        """Runs of segments. A layer starts wherever the first pattern of weight shapes that repeats comes round.

        Convolutions change shape from stage to stage, so theirs start at a stride, if only one value crosses there.
        """
        segments = self._segments
        products = (segment for segment in segments if not segment.convolves)
        counts = Counter(segment.signature for segment in products if self._inventory.head not in segment.uses)
        opening = next((segment.signature for segment in segments if counts[segment.signature] > 1), None)
        starts = {0, len(segments)}
        for index, segment in enumerate(segments):
            if segment.signature == opening or self._inventory.head in segment.uses:
                starts.add(index)
            if segment.strides and len(self._crossing(index)) == 1:
                starts.add(index)
            if all(use.activation is None for use in segment.uses):
                starts.add(index + 1)
        return [range(start, stop) for start, stop in pairwise(sorted(starts))]

    def shard(self, span: range) -> Shard:
        inventory = self._inventory
        every_use = [use for index in span for use in self._segments[index].uses]
        experts = self._expert_sites(every_use)
        apart = {weight.name for site in experts for weight in site.weights}
        uses = [use for use in every_use if use.matrix.name in inventory.weights and use.matrix.name not in apart]
        products = [use for use in every_use if use.activation is not None]
        sites = self._sites(
            [use for use in uses if use.activation is not None and use.matrix.name in inventory.in_sites]
        )
        names = dict.fromkeys(name_of(use.matrix) for use in uses if use.matrix.name not in inventory.in_sites)
        plain = [inventory.weights[name] for name in names if self._owner[name] in span]
        takes, gives = self._crossing(span.start), self._crossing(span.stop)
        wanted = gives + tuple(site.activation for site in sites)
        wanted += tuple(name for site in experts for name in (site.mixture.tokens, site.mixture.router))
        nodes = self._extractor.nodes(takes, wanted) if self._peak_tracked else []
        tensors = (node for node in nodes if node.op_type not in SEQUENCE_MAKERS and not _rearranges_constant(node))
        peak_tracked = tuple(value.name for node in tensors for value in node.outputs if value.name)
        starts = [*(segment.start for segment in self._segments), len(self._position)]
        inside = range(starts[span.start], starts[span.stop])
        ranged = tuple(name for name, node in self._ranged.items() if self._position[node] in inside)
        # A matrix product and a convolution of one value would take different axes for its channels.
        inputs = Counter(name for name, _ in {(w.ends[0], bool(w.kernel)) for w in plain})
        read = {name_of(use.activation) for use in uses if use.activation is not None} & self._ranged.keys()
        averaged = {w.ends[0]: w for w in plain if w.linear and w.ends[0] in read and inputs[w.ends[0]] == 1}
        program = self._extractor.extract(takes, wanted + peak_tracked + ranged + tuple(averaged))
        return Shard(
            takes,
            gives,
            program,
            tuple(sites),
            tuple(plain),
            tuple(map(_work_of, products)),
            self._quantizer.method,
            peak_tracked,
            ranged,
            tuple(averaged.values()),
            tuple(self._crossing_bytes(index + 1) for index in span),
            experts,
        )

    def steps(self, span: range, whole: Shard) -> Iterator[Step]:
        """The shard `whole`, a segment at a time."""
        for index in span:
            shard, uses = self.shard(range(index, index + 1)), self._segments[index].uses
            activations = tuple(site.activation for site in shard.sites)
            sites = tuple(site for site in whole.sites if site.activation in activations)
            solved = {weight.name for site in sites for weight in site.weights}
            found = ((name_of(use.matrix), stream_of(use), use) for use in uses if use.matrix.name in solved)
            streams = {
                name: name_of(stream)
                for name, stream, use in found
                if stream in self._lifetimes and self._lifetimes[stream][0] < use.position and stream is not None
            }
            watched = (*activations, *streams.values())
            program = self._extractor.extract(shard.takes, shard.gives + watched + shard.peak_tracked)
            shard = replace(shard, sites=sites, program=program)
            yield Step(index, shard, self._extractor.extract(shard.takes, watched), streams)

    def _expert_sites(self, uses: list[Use]) -> tuple[ExpertSite, ...]:
        weights, sites = self._inventory.weights, []
        nodes = dict.fromkeys(use.node for use in uses if self._solves_experts and len(use.matrix.uses()) == 1)
        for mixture in filter(None, map(Mixture.of, nodes)):
            if mixture.up.name in weights and mixture.down.name in weights:
                pair = weights[mixture.up.name], weights[mixture.down.name]
                sites.append(ExpertSite(f"experts of {mixture.output}", pair, mixture=mixture))
        return tuple(sites)

    def _sites(self, uses: list[Use]) -> list[Site]:
        tables = {use.matrix for use in self._inventory.uses if use.activation is None}
        use_counts = Counter(use.matrix for use in uses)
        sites = []
        for activation, group in by_activation(uses).items():
            assert activation is not None
            weights = tuple(self._inventory.weights[name] for name in dict.fromkeys(name_of(u.matrix) for u in group))
            channels = weights[0].k
            vectors, producer = {}, None
            is_head, is_table = self._inventory.head in group, any(use.matrix in tables for use in group)
            if self._foldable and not is_table and scale_folding.only_feeds(activation, [use.node for use in group]):
                vectors = scale_folding.vector_inputs(activation, channels)
                weight_behind = {
                    use.node.outputs[0]: name_of(use.matrix)
                    for use in uses
                    if is_standard(use.node, "MatMul")
                    and use_counts[use.matrix] == 1
                    and use.shape[1] == channels
                    and use.matrix not in tables
                }
                producer = None if vectors else scale_folding.producing_weight(activation, weight_behind)
            folded = tuple(map(stored, vectors.values()))
            sites.append(Site(name_of(activation), weights, folded, producer, is_head, is_table, pool_of(activation)))
        return sites

    def _crossing(self, segment: int) -> tuple[str, ...]:
        if segment == len(self._segments):
            return (self._output,)
        cut = self._segments[segment].start
        return tuple(name_of(value) for value, (born, last) in self._lifetimes.items() if born < cut <= last)

    def _crossing_bytes(self, segment: int) -> int:
        """The model's output crosses no cut."""
        return 0 if segment == len(self._segments) else self._live_bytes[self._segments[segment].start]

    def _find_live_bytes(self, graph: ir.Graph) -> list[int]:
        widths, changes = activation_widths(graph, self._inventory.uses), np.zeros(len(self._position) + 2, np.int64)
        for value, (born, last) in self._lifetimes.items():
            changes[born + 1] += int(4 * widths[value])
            changes[last + 1] -= int(4 * widths[value])
        live: list[int] = changes.cumsum().tolist()
        return live

    def _find_lifetimes(self, graph: ir.Graph) -> dict[ir.Value, tuple[int, int]]:
        """For each value that depends on a weight, the positions of its producer and of its last reader."""
        weighted = {use.node for use in self._inventory.uses}
        lifetimes: dict[ir.Value, tuple[int, int]] = {}
        for node, position in self._position.items():
            read = [value for value in inputs_of(node) if value in lifetimes]
            lifetimes.update((value, (lifetimes[value][0], position)) for value in read)
            if read or node in weighted:
                lifetimes.update((value, (position, position)) for value in node.outputs)
        if (output := main_output(graph)) in lifetimes:
            lifetimes[output] = (lifetimes[output][0], len(graph))
        return lifetimes

    def _find_segments(self) -> list[Segment]:
        changes = np.zeros(len(self._position) + 2, np.int64)
        for value, (born, last) in self._lifetimes.items():
            producer = value.producer()
            is_sequence = producer is not None and producer.op_type in SEQUENCE_MAKERS
            cost = 1 if self._quantizer.can_cut_at(value) and not is_sequence else UNCUTTABLE
            changes[born + 1] += cost
            changes[last + 1] -= cost
        live = changes.cumsum()

        segments: list[Segment] = []
        reached = -1
        lookups = [[use] for use in self._inventory.uses if use.activation is None]
        products = by_activation(use for use in self._inventory.uses if use.activation is not None).values()
        for group in sorted([*lookups, *products], key=lambda group: group[0].position):
            first = self._position[group[0].node]
            # The gate compares final hidden states, so the head is cut right at its input and ends the model.
            earliest = first if self._inventory.head in group else reached + 1
            open_ended = bool(segments) and self._inventory.head in segments[-1].uses
            if not segments:
                segments.append(Segment(0, []))
            elif first > reached and not open_ended and live[earliest : first + 1].min() < UNCUTTABLE:
                segments.append(Segment(earliest + int(live[earliest : first + 1].argmin()), []))
            segments[-1].uses += group
            reached = max(reached, self._position[group[-1].node])
        return segments


def _work_of(use: Use) -> tuple[int, int]:
    """K, and the columns that a token meets: of an MoE node, only those of its chosen experts."""
    k, n = use.shape
    if use.node.op_type != "MoE":
        return k, n
    return k, n // stored(use.matrix).shape[0] * use.node.attributes.get_int("k", 1)


def _rearranges_constant(node: ir.Node) -> bool:
    return is_standard(node, "Cast", "Identity", "Transpose") and all(
        value and value.is_initializer() for value in node.inputs
    )
