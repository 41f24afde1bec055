"""Change the source's graphs before the work, so that what is validated is what is delivered."""

from dataclasses import replace

import onnx_ir as ir

from algorithms.methods.registry import METHODS
from pipeline.job import Job
from pipeline.models.source import Source
from shards.graph import onnx_graph
from shards.passes import fix_shapes, opsets, unfuse_weights


def adapted(source: Source, job: Job) -> Source:
    """With the shapes and the opset that were asked for, and with no weight inside a fused operator."""
    with_attention = not METHODS[job.method].activations  # those methods have QAttention
    is_fused = any(unfuse_weights.fused_nodes(model, with_attention) for model in source.unclaimed.values())
    if not (job.dim or job.opset or is_fused):
        return source
    models = [onnx_graph.load(content, source.folder.label(name)) for name, content in source.graphs.items()]
    if job.opset:
        models = [opsets.at_opset(model, job.opset) for model in models]
    if job.dim:
        fix_shapes.fix_dimensions(models, job.dim)
    for model in models:
        unfuse_weights.take_weights_out(model, with_attention)
    contents = (ir.to_proto(model).SerializeToString() for model in models)
    return replace(source, graphs=dict(zip(source.graphs, contents, strict=True)), unclaimed={})
