"""The gate's last check: what shows only when the model runs from end to end, such as steps on its cache."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from algorithms.metrics.divergence import Divergence
from algorithms.metrics.fidelity import Fidelity, compare_outputs
from pipeline.data.samples import Rows
from pipeline.output.stitched import Stitched
from pipeline.planning import costs
from pipeline.report import Generation
from pipeline.validation.prompts import Prompts
from pipeline.validation.whole_tasks import ChainedModel, DecodeTask, Model, OutputsTask, PromptsTask, SavedModel
from pipeline.workers.executor import Executor
from pipeline.workers.resources import Cost
from shards.inference.chained_model import Chain

LARGEST_FLOAT_SAMPLED = 2**30  # a larger float model is not loaded just to show its continuations
SAMPLES = 4
Outputs = Sequence[Mapping[str, np.ndarray]]  # for each sample
Results = tuple[Divergence, list[Generation], dict[str, Fidelity]]  # as in a `WholeCheck`


@dataclass(frozen=True)
class WholeCheck:
    note: str  # what was done
    steps: Divergence = field(default_factory=Divergence)
    generations: list[Generation] = field(default_factory=list)
    other_outputs: dict[str, Fidelity] = field(default_factory=dict)  # the wave follows only the main one


def check_whole(stitched: Stitched, rows: Rows, executor: Executor) -> WholeCheck:
    cost, model = _quantized(stitched, executor)
    check = _check_decoding if stitched.feeder.predicts_tokens else _check_outputs
    steps, generations, others = check(stitched, cost, model, rows, executor)
    note = "cached steps against a full pass" if steps.tokens else "ran from end to end, with no cache to step with"
    if isinstance(model, ChainedModel):
        note += ", shard by shard on an fp32 copy" if stitched.is_bf16 else ", shard by shard"
    return WholeCheck(note, steps, generations, others)


def float_steps(stitched: Stitched, rows: Rows, executor: Executor) -> Divergence:
    """The float model's own steps, to tell whose fault it is when the quantized model's differ."""
    cost, model = _original(stitched, executor)
    task: DecodeTask | OutputsTask
    if not stitched.feeder.predicts_tokens:
        task = OutputsTask("the float model", cost, model, _few(rows))
    else:
        task = DecodeTask("the float model", cost, model, max(rows, key=len), [])
    ((steps, _),) = executor.run("Decoding", [task])
    return steps


def _check_decoding(stitched: Stitched, cost: Cost, model: Model, rows: Rows, executor: Executor) -> Results:
    prompts, float_bytes = Prompts(stitched.source, stitched.feeder), stitched.source.size
    # Continuations only illustrate, and shard by shard each of their tokens would read the whole model.
    prompted = prompts.rows if isinstance(model, SavedModel) else []
    tasks: list[DecodeTask | PromptsTask] = [DecodeTask("the whole model", cost, model, max(rows, key=len), prompted)]
    if prompted and float_bytes <= LARGEST_FLOAT_SAMPLED and _loads_whole(stitched, float_bytes, executor):
        tasks.append(PromptsTask("the float model", *_original(stitched, executor), prompted))
    (steps, quantized), *original = executor.run("Decoding", tasks)
    return steps, prompts.generations(original[0] if original else [], quantized), {}


def _check_outputs(stitched: Stitched, cost: Cost, model: Model, rows: Rows, executor: Executor) -> Results:
    tasks = [OutputsTask("the whole model", cost, model, _few(rows))]
    if len(stitched.view.graph.outputs) > 1 + len(stitched.feeder.caches):
        tasks.append(OutputsTask("the float model", *_original(stitched, executor), _few(rows)))
    (steps, actual), *original = executor.run("Loading", tasks)
    others = {}
    if original:
        _, expected = original[0]
        others = _compare_others(expected, actual, stitched.feeder.output)
    return steps, [], others


def _few(rows: Rows) -> list[np.ndarray]:
    return [np.asarray(example)[None] for example in rows[:SAMPLES]]


def _compare_others(expected: Outputs, actual: Outputs, main: str) -> dict[str, Fidelity]:
    totals = defaultdict[str, Fidelity](Fidelity)
    for reference, found in zip(expected, actual, strict=True):
        for name in sorted(reference.keys() - {main}):
            totals[name] += compare_outputs(name, reference[name], found[name])
    return dict(totals)


def _quantized(stitched: Stitched, executor: Executor) -> tuple[Cost, Model]:
    size = stitched.rewritten.size
    if _loads_whole(stitched, size, executor):
        return costs.whole_model_cost(size), SavedModel(*stitched.whole, stitched.feeder, stitched.qdq_level)
    chains = _chains(stitched, stitched.load)
    cost = costs.chained_model_cost(size, stitched.plan.worker_bytes)
    return cost, ChainedModel(stitched.data_folder, chains, stitched.feeder)


def _original(stitched: Stitched, executor: Executor) -> tuple[Cost, Model]:
    source, feeder = stitched.source, stitched.plan.feeder
    if _loads_whole(stitched, source.size, executor):
        return costs.whole_model_cost(source.size), SavedModel(*source.whole, feeder, stitched.qdq_level)
    cost = costs.chained_model_cost(source.size, stitched.plan.worker_bytes)
    return cost, ChainedModel(source.folder, _chains(stitched, source.load), feeder)


def _chains(stitched: Stitched, load: Callable[[], list[ir.Model]]) -> list[Chain]:
    shard_bytes = costs.chained_shard_bytes(stitched.plan.worker_bytes)
    return [Chain.of(*copies, shard_bytes, stitched.qdq_level) for copies in zip(load(), load(), strict=True)]


def _loads_whole(stitched: Stitched, model_bytes: int, executor: Executor) -> bool:
    """A CPU has no bf16 kernels, and only shards are turned into fp32."""
    largest = max((worker.memory for worker in executor.pool.workers()), default=executor.memory)
    return not stitched.is_bf16 and costs.whole_model_cost(model_bytes).memory <= min(executor.memory, largest)
