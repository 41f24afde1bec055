"""The gate's last check: what shows only when the model runs from end to end, such as steps on its cache."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from algorithms.metrics.divergence import Divergence
from algorithms.metrics.fidelity import Fidelity, compare_outputs
from pipeline.data.samples import Rows
from pipeline.output.stitch import Stitched
from pipeline.planning import costs
from pipeline.report import Generation
from pipeline.validation.prompts import Prompts
from pipeline.validation.whole_tasks import (
    ChainedModel,
    SavedModel,
    WholeModelTask,
    continuations,
    decode,
    run_samples,
    whole_source,
)
from pipeline.workers.executor import Executor
from shards.inference.chained_model import Chain
from shards.inference.whole_model import WholeModel

LARGEST_FLOAT_SAMPLED = 2**30  # a larger float model is not loaded just to show its continuations
SAMPLES = 4


@dataclass(frozen=True)
class WholeCheck:
    note: str  # what was done
    steps: Divergence = field(default_factory=Divergence)
    generations: list[Generation] = field(default_factory=list)
    other_outputs: dict[str, Fidelity] = field(default_factory=dict)  # the wave follows only the main one


@dataclass(frozen=True)
class WholeChecker:
    stitched: Stitched
    rows: Rows
    executor: Executor

    @cached_property
    def memory(self) -> int:
        largest = max((worker.memory for worker in self.executor.pool.workers()), default=self.executor.memory)
        return min(self.executor.memory, largest, costs.whole_model_limit(self.stitched.plan.worker_bytes))

    def check(self) -> WholeCheck:
        return self._check_decoding() if self.stitched.feeder.predicts_tokens else self._check_outputs()

    def float_steps(self) -> Divergence:
        """The float model's own steps, to tell whose fault it is when the quantized model's differ."""
        ((steps, _),) = self.executor.run("Decoding", [self._task(self._stepping([]), is_float=True)])
        return steps

    def _check_decoding(self) -> WholeCheck:
        prompts, float_bytes = Prompts(self.stitched.source, self.stitched.feeder), self.stitched.source.size
        # Continuations only illustrate, and shard by shard each of their tokens would read the whole model.
        prompted = prompts.rows if self._loads_whole(self.stitched.rewritten.size) else []
        tasks = [self._task(self._stepping(prompted))]
        if prompted and float_bytes <= LARGEST_FLOAT_SAMPLED and self._loads_whole(float_bytes):
            tasks.append(replace(self._task(partial(continuations, prompted), is_float=True), is_optional=True))
        (steps, quantized), *original = self.executor.run("Decoding", tasks)
        return WholeCheck(self._note(steps), steps, prompts.generations(original[0] if original else None, quantized))

    def _check_outputs(self) -> WholeCheck:
        feeder, tasks = self.stitched.feeder, [self._task(self._stepping([]))]
        if len(self.stitched.view.graph.outputs) > 1 + len(feeder.caches):
            tasks.append(self._task(self._stepping([]), is_float=True))
        (steps, actual), *original = self.executor.run("Loading", tasks)
        others = defaultdict[str, Fidelity](Fidelity)
        for _, expected in original:
            for reference, found in zip(expected, actual, strict=True):
                for name in sorted(reference.keys() - {feeder.output}):
                    others[name] += compare_outputs(name, reference[name], found[name])
        return WholeCheck(self._note(steps), steps, other_outputs=dict(others))

    def _stepping(self, prompts: Sequence[np.ndarray]) -> Callable[[WholeModel], Any]:
        """The work whose first result is how far cached steps are from a full pass."""
        if self.stitched.feeder.predicts_tokens:
            return partial(decode, max(self.rows, key=len), prompts)
        return partial(run_samples, [np.asarray(example)[None] for example in self.rows[:SAMPLES]])

    def _task(self, work: Callable[[WholeModel], Any], is_float: bool = False) -> WholeModelTask:
        plan, qdq_level = self.stitched.plan, self.stitched.plan.analysis.job.qdq_level
        model = self.stitched.source if is_float else self.stitched
        label, feeder = ("the float model", plan.feeder) if is_float else ("the whole model", self.stitched.feeder)
        size = model.size if is_float else self.stitched.rewritten.size
        if self._loads_whole(size):
            whole = (
                whole_source(self.stitched.source, feeder, qdq_level)
                if is_float
                else SavedModel(model.saved, feeder, qdq_level)
            )
            return WholeModelTask(label, costs.whole_model_cost(size), whole, work)
        shard_bytes = costs.chained_shard_bytes(plan.worker_bytes)
        chains = [Chain.of(graph, shard_bytes, qdq_level) for graph in model.load()]
        cost = costs.chained_model_cost(size, plan.worker_bytes)
        return WholeModelTask(label, cost, ChainedModel(model.weights, chains, feeder), work)

    def _note(self, steps: Divergence) -> str:
        note = "cached steps against a full pass" if steps.tokens else "ran from end to end, with no cache to step with"
        if self._loads_whole(self.stitched.rewritten.size):
            return note
        return f"{note}, shard by shard on an fp32 copy" if self._is_bf16 else f"{note}, shard by shard"

    def _loads_whole(self, model_bytes: int) -> bool:
        """A CPU has no bf16 kernels, and only shards are turned into fp32."""
        return not self._is_bf16 and costs.whole_model_cost(model_bytes).memory <= self.memory

    @property
    def _is_bf16(self) -> bool:
        return self.stitched.plan.analysis.inventory.float_type == ir.DataType.BFLOAT16
