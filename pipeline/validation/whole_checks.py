"""The gate's last check: what shows only when the model is loaded whole, if it fits on a worker."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from algorithms.divergence import Divergence
from algorithms.fidelity import Fidelity, compare_outputs
from pipeline import units
from pipeline.data.samples import Rows
from pipeline.output.report import Generation
from pipeline.output.stitched import Stitched
from pipeline.planning import costs
from pipeline.validation.prompts import Prompts
from pipeline.validation.whole_tasks import DecodeTask, OutputsTask, PromptsTask, SavedModel
from pipeline.workers.stage import Crew
from shards.signature import Signature

LARGEST_FLOAT_SAMPLED = 2**30  # a larger float model is not loaded just to show its continuations
SAMPLES = 4
STEPPED = "cached steps against a full pass"
Outputs = Sequence[Mapping[str, np.ndarray]]  # for each sample


@dataclass(frozen=True)
class WholeCheck:
    note: str  # what was done, or why nothing was
    steps: Divergence = field(default_factory=Divergence)
    generations: list[Generation] = field(default_factory=list)
    other_outputs: dict[str, Fidelity] = field(default_factory=dict)  # the wave follows only the main one


def check_whole(stitched: Stitched, rows: Rows, crew: Crew) -> WholeCheck:
    if stitched.is_bf16:
        return WholeCheck("skipped: a bf16 model runs on CUDA, not on a CPU; the other figures are of an fp32 copy")
    if not _fits(stitched.plan.output_bytes, crew):
        needed = costs.whole_model_cost(stitched.plan.output_bytes).memory
        return WholeCheck(f"skipped: the whole model needs {units.size(needed)} on one worker")
    check = _check_outputs if isinstance(stitched.decoder, Signature) else _check_decoding
    return check(stitched, rows, crew)


def _check_decoding(stitched: Stitched, rows: Rows, crew: Crew) -> WholeCheck:
    prompts, float_bytes = Prompts(stitched.source, stitched.decoder), stitched.source.size
    cost, longest = costs.whole_model_cost(stitched.plan.output_bytes), max(rows, key=len)
    tasks: list[DecodeTask | PromptsTask] = [
        DecodeTask("the whole model", cost, _quantized(stitched), longest, prompts.rows)
    ]
    if prompts.rows and float_bytes <= LARGEST_FLOAT_SAMPLED and _fits(float_bytes, crew):
        cost = costs.whole_model_cost(float_bytes)
        tasks.append(PromptsTask("the float model", cost, _original(stitched), prompts.rows))
    (steps, quantized), *original = crew.run("Decoding", tasks)
    generations = prompts.generations(original[0] if original else [], quantized)
    return WholeCheck(STEPPED if steps.tokens else "loaded and ran; no cache to step with", steps, generations)


def _check_outputs(stitched: Stitched, rows: Rows, crew: Crew) -> WholeCheck:
    few, float_bytes = [np.asarray(example)[None] for example in rows[:SAMPLES]], stitched.source.size
    cost = costs.whole_model_cost(stitched.plan.output_bytes)
    tasks = [OutputsTask("the whole model", cost, _quantized(stitched), few)]
    has_others = len(stitched.view.graph.outputs) > 1 + len(stitched.decoder.caches)
    if has_others and _fits(float_bytes, crew):
        tasks.append(OutputsTask("the float model", costs.whole_model_cost(float_bytes), _original(stitched), few))
    (steps, actual), *original = crew.run("Loading", tasks)
    others = {}
    if original:
        _, expected = original[0]
        others = _compare_others(expected, actual, stitched.decoder.output)
    return WholeCheck(STEPPED if steps.tokens else "loaded and ran", steps, other_outputs=others)


def _compare_others(expected: Outputs, actual: Outputs, main: str) -> dict[str, Fidelity]:
    totals = defaultdict[str, Fidelity](Fidelity)
    for reference, found in zip(expected, actual, strict=True):
        for name in sorted(reference.keys() - {main}):
            totals[name] += compare_outputs(name, reference[name], found[name])
    return dict(totals)


def _quantized(stitched: Stitched) -> SavedModel:
    return SavedModel(*stitched.whole, stitched.decoder, stitched.qdq_level)


def _original(stitched: Stitched) -> SavedModel:
    assert stitched.plan.decoder is not None
    return SavedModel(*stitched.source.whole, stitched.plan.decoder, stitched.qdq_level)


def _fits(model_bytes: int, crew: Crew) -> bool:
    largest = max((worker.memory for worker in crew.pool.workers()), default=crew.memory)
    return costs.whole_model_cost(model_bytes).memory <= min(crew.memory, largest)
