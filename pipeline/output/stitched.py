"""A quantized model in the work store, as trials and the gate see it."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from pipeline.models.source import Source
from pipeline.planning.plan import Plan, decoder_of, signature_of
from pipeline.report import File
from pipeline.storage.folders import Folder
from shards import views
from shards.graph import onnx_graph
from shards.inputs.tensor_feeds import Signature
from shards.inputs.token_feeds import Decoder


@dataclass(frozen=True, kw_only=True)
class Stitched:
    plan: Plan
    source: Source
    folder: Folder
    files: Mapping[str, File]
    graphs: list[str]  # those of the files
    qdq_level: int
    is_bf16: bool
    kept_in_fp32: list[str]  # the values that fp16 could not hold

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
    def decoder(self) -> Decoder:
        if self.plan.decoder is None or isinstance(self.plan.decoder, Signature):
            return signature_of(self.view, self.source)
        return replace(decoder_of(self.view, self.source), selections=self.plan.decoder.selections)
