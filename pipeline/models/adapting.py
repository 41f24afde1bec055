"""Give the source the shapes and the opset that were asked for, so that what is validated is what is delivered."""

from dataclasses import replace

import onnx_ir as ir

from pipeline.models.source import Source
from pipeline.settings import Job
from shards import dimensions, graph, opsets


def adapted(source: Source, job: Job) -> Source:
    if not job.dim and not job.opset:
        return source
    models = [graph.load(content, source.folder.label(name)) for name, content in source.graphs.items()]
    if job.opset:
        models = [opsets.at_opset(model, job.opset) for model in models]
    if job.dim:
        dimensions.fix_dimensions(models, job.dim)
    contents = (ir.to_proto(model).SerializeToString() for model in models)
    return replace(source, graphs=dict(zip(source.graphs, contents, strict=True)), unclaimed={})
