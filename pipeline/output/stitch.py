"""Assemble the solved shards into a model in the work store."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from pipeline.models.feeders import tensor_feeder_of, token_feeder_of
from pipeline.models.source import ModelFiles, Source, WeightFiles
from pipeline.planning import costs
from pipeline.planning.naming import DATA_FILE, Naming
from pipeline.planning.plan import Plan, Rewritten
from pipeline.report import File
from pipeline.storage.folders import Folder
from pipeline.workers.context import Context
from pipeline.workers.executor import Executor
from pipeline.workers.scheduler import Task
from shards import stitching, views
from shards.activations.calibrated import Calibrated
from shards.graph import onnx_graph
from shards.inputs.feeder import Feeder


@dataclass(frozen=True)
class Stitched:
    plan: Plan
    rewritten: Rewritten
    source: Source
    saved: ModelFiles
    files: Mapping[str, File]
    kept_in_fp32: list[str]  # the values that fp16 could not hold

    @property
    def size(self) -> int:
        return sum(file.bytes for file in self.files.values())

    @property
    def folder(self) -> Folder:
        """Where the graphs look for their data files."""
        return self.saved.folder / posixpath.dirname(self.saved.graphs[0])

    @property
    def weights(self) -> WeightFiles:
        return WeightFiles(self.folder)

    def load(self) -> list[ir.Model]:
        """As `Source.load`."""
        return [onnx_graph.load(self.saved.folder.read(name), "The stitched model") for name in self.saved.graphs]

    @cached_property
    def view(self) -> ir.Model:
        return views.flat_view(self.load())

    @cached_property
    def feeder(self) -> Feeder:
        if not self.plan.feeder.predicts_tokens:
            return tensor_feeder_of(self.view, self.source)
        return replace(token_feeder_of(self.view, self.source), selections=self.plan.feeder.selections)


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
    fellows: Mapping[str, ir.Model],
    solved: Calibrated,
    narrowed: Collection[str],
    naming: Naming,
    staging: Folder,
    executor: Executor,
) -> dict[str, File]:
    """Write the data files side by side, and then the graphs. `rewritten` is left pointing at them.

    `fellows` are graphs that go along in float.
    """
    origins = solved.origins
    new = {name: solved.tensors[key] for name, key in rewritten.result_keys.items()}
    tasks: list[StitchTask] = []
    owners, models = [], dict(zip(naming.graphs, rewritten.models, strict=True)) | dict(fellows)
    for graph, model in models.items():
        changes = ({}, ()) if graph in fellows else (new, narrowed)
        data_files = stitching.lay_out(model, *changes, origins, naming.file_cap(rewritten.size))
        for index, pieces in enumerate(data_files):
            cost = costs.copy_cost(sum(piece.tensor.nbytes for piece in pieces))
            name = naming.data_file(graph, index)
            tasks.append(StitchTask(f"data file {len(tasks)}", cost, pieces, origins, staging, name))
            owners.append(graph)
    written = executor.run("Stitching", tasks)
    files = dict(written)
    for graph, model in models.items():
        own = zip(owners, written, tasks, strict=True)
        named = [(posixpath.basename(name), task.pieces) for owner, (name, _), task in own if owner == graph]
        files.update([staging.write(graph, [stitching.graph_content(model, named)])])
    return files
