"""Assemble the solved shards into a model in the work store."""

import posixpath
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from pipeline.planning import costs
from pipeline.planning.naming import DATA_FILE, Naming
from pipeline.planning.plan import Plan
from pipeline.report import File
from pipeline.storage.folders import Folder
from pipeline.storage.store import Solution
from pipeline.workers.context import Context
from pipeline.workers.executor import Executor
from pipeline.workers.resources import Cost
from shards import stitching


@dataclass(frozen=True)
class StitchTask:
    label: str
    cost: Cost
    pieces: Sequence[stitching.Piece]
    origins: stitching.Origins
    destination: Folder
    name: str | None  # if it is not to be named after its content
    in_wave: bool = False

    def run(self, context: Context) -> tuple[str, File]:
        def content() -> Iterator[bytes | memoryview]:
            for chunk in stitching.file_content(self.pieces, self.origins):
                context.check()
                yield chunk

        return self.destination.write(self.name or (lambda digest: DATA_FILE.format(digest[:12])), content())


def stitch(
    plan: Plan,
    origins: stitching.Origins,
    solved: Collection[Solution],
    narrowed: Collection[str],
    naming: Naming,
    staging: Folder,
    executor: Executor,
) -> dict[str, File]:
    """Write the data files side by side, and then the graphs. `plan.quantized` is left pointing at them."""
    places = {key: tensor for solution in solved for key, tensor in solution.tensors.items()}
    new = {name: places[key] for name, key in plan.result_keys.items()}
    tasks: list[StitchTask] = []
    owners = []
    for graph, model in zip(naming.graphs, plan.quantized, strict=True):
        for index, pieces in enumerate(stitching.lay_out(model, new, narrowed, origins, plan.file_cap)):
            cost = costs.copy_cost(sum(piece.tensor.nbytes for piece in pieces))
            tasks.append(
                StitchTask(f"data file {len(tasks)}", cost, pieces, origins, staging, naming.data_file(graph, index))
            )
            owners.append(graph)
    written = executor.run("Stitching", tasks)
    files = dict(written)
    for graph, model in zip(naming.graphs, plan.quantized, strict=True):
        own = zip(owners, written, tasks, strict=True)
        named = [(posixpath.basename(name), task.pieces) for owner, (name, _), task in own if owner == graph]
        files.update([staging.write(graph, [stitching.graph_content(model, named)])])
    return files
