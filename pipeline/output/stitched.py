"""A quantized model in the work store, as trials and the gate see it."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from pipeline.models.feeders import tensor_feeder_of, token_feeder_of
from pipeline.models.source import Source
from pipeline.planning.plan import Plan, Rewritten
from pipeline.report import File
from pipeline.storage.folders import Folder
from shards import views
from shards.graph import onnx_graph
from shards.inputs.feeder import Feeder


@dataclass(frozen=True)
class Stitched:
    plan: Plan
    rewritten: Rewritten
    source: Source
    folder: Folder
    files: Mapping[str, File]
    graphs: list[str]  # those of the files
    kept_in_fp32: list[str]  # the values that fp16 could not hold

    @property
    def qdq_level(self) -> int:
        return self.plan.analysis.job.accuracy_level or 1

    @property
    def is_bf16(self) -> bool:
        return self.plan.analysis.inventory.float_type == ir.DataType.BFLOAT16

    @property
    def size(self) -> int:
        return sum(file.bytes for file in self.files.values())

    @property
    def data_folder(self) -> Folder:
        """Where the graphs look for their data files."""
        return self.folder / posixpath.dirname(self.graphs[0])

    @property
    def whole(self) -> tuple[Folder, list[str], list[str]]:
        """As `Source.whole`."""
        return self.folder, list(self.files), self.graphs

    def load(self) -> list[ir.Model]:
        """As `Source.load`."""
        return [onnx_graph.load(self.folder.read(name), "The stitched model") for name in self.graphs]

    @cached_property
    def view(self) -> ir.Model:
        return views.flat_view(self.load())

    @cached_property
    def feeder(self) -> Feeder:
        if not self.plan.feeder.predicts_tokens:
            return tensor_feeder_of(self.view, self.source)
        return replace(token_feeder_of(self.view, self.source), selections=self.plan.feeder.selections)
