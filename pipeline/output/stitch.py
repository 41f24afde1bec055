"""Assemble the solved shards into a model in the work store."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pipeline.planning import costs
from pipeline.planning.naming import DATA_FILE, Naming
from pipeline.planning.plan import Rewritten
from pipeline.report import File
from pipeline.storage.folders import Folder
from pipeline.workers.context import Context
from pipeline.workers.executor import Executor
from pipeline.workers.scheduler import Task
from shards import stitching
from shards.activations.calibrated import Calibrated


@dataclass(frozen=True)
class StitchTask(Task):
    pieces: Sequence[stitching.Piece]
    origins: stitching.Origins
    destination: Folder
    name: str | None  # if it is not to be named after its content

    def run(self, context: Context) -> tuple[str, File]:
        content = context.checked(stitching.file_content(self.pieces, self.origins))
        return self.destination.write(self.name or (lambda digest: DATA_FILE.format(digest[:12])), content)


def stitch(
    rewritten: Rewritten,
    solved: Calibrated,
    narrowed: Collection[str],
    naming: Naming,
    staging: Folder,
    executor: Executor,
) -> dict[str, File]:
    """Write the data files side by side, and then the graphs. `rewritten` is left pointing at them."""
    origins = solved.origins
    new = {name: solved.tensors[key] for name, key in rewritten.result_keys.items()}
    tasks: list[StitchTask] = []
    owners = []
    for graph, model in zip(naming.graphs, rewritten.models, strict=True):
        for index, pieces in enumerate(
            stitching.lay_out(model, new, narrowed, origins, naming.file_cap(rewritten.size))
        ):
            cost = costs.copy_cost(sum(piece.tensor.nbytes for piece in pieces))
            tasks.append(
                StitchTask(f"data file {len(tasks)}", cost, pieces, origins, staging, naming.data_file(graph, index))
            )
            owners.append(graph)
    written = executor.run("Stitching", tasks)
    files = dict(written)
    for graph, model in zip(naming.graphs, rewritten.models, strict=True):
        own = zip(owners, written, tasks, strict=True)
        named = [(posixpath.basename(name), task.pieces) for owner, (name, _), task in own if owner == graph]
        files.update([staging.write(graph, [stitching.graph_content(model, named)])])
    return files
