"""Rows for a decoder that takes embeddings, made by the graph beside it that turns token ids into them."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from algorithms.compute.device import CPU
from pipeline.data.samples import Samples
from pipeline.job import Data, Job
from pipeline.models.companions import USUAL_PARTS
from pipeline.models.source import GENAI_CONFIG, Source, open_source
from shards.errors import InputError, RefusedError
from shards.graph.onnx_graph import name_of
from shards.inference.chained_model import Chain, ChainSession
from shards.inputs.detect import free_inputs
from shards.inputs.token_feeder import EMBEDDINGS, TOKENS, as_records, token_ids


def with_embedding_graph(source: Source, job: Job) -> Source:
    """Unless the data holds the embeddings itself."""
    if not source.takes_embeddings:
        return source
    name = source.config(GENAI_CONFIG).get("model", {}).get("embedding", {}).get("filename", USUAL_PARTS[0])
    if name not in (source.built.fellows if source.built else source.folder.listing()) or name in source.graphs:
        return source
    data = job.calibration or job.validation
    return source if data and _holds_embeddings(data) else replace(source, embedding_graph=name)


def _holds_embeddings(data: Data) -> bool:
    if isinstance(data, str):
        from pipeline.data.datafiles import read_records  # Arrow is slow to import
        from pipeline.data.records import CONTENT, Columns

        with suppress(InputError, StopIteration):
            _, record = next(read_records(data, Columns(named=EMBEDDINGS, tensors=True)))
            return np.ndim(record[CONTENT]) > 1
        return False
    # A stream cannot be looked into without using it up, and usually holds the graph's own inputs.
    return not isinstance(data, Sequence) or (isinstance(data[0], Mapping) and EMBEDDINGS in data[0])


def embedded(samples: Samples, source: Source) -> Samples:
    """Each token gains its embedding. The graph's other inputs, such as pictures' features, are given empty."""
    assert source.embedding_graph is not None
    if source.built:
        model, weights = source.fellows[source.embedding_graph], source.weights
    else:
        embedding = open_source(source.folder, [source.embedding_graph])
        (model,), weights = embedding.load(), embedding.weights
    empty = {}
    for value in free_inputs(model.graph):
        shape = [dim if isinstance(dim, int) else 0 for dim in value.shape or ()]
        empty[name_of(value)] = np.zeros(shape, (value.dtype or ir.DataType.FLOAT).numpy())
    ids_input = next((name for name in empty if name.endswith("input_ids")), next(iter(empty)))
    session = ChainSession(Chain.of(model, sys.maxsize, 1), weights, CPU, stays_loaded=True)

    def with_embeddings(row: np.ndarray) -> np.ndarray:
        ids = token_ids(row)[None].astype(empty[ids_input].dtype)
        fields = {name: row[name] for name in row.dtype.names} if row.dtype.names else {TOKENS: row}
        try:
            ((embeddings,),) = session.run(session.outputs[:1], [empty | {ids_input: ids}])
        except RefusedError as error:
            raise RefusedError(error.problem, "Pass data with an inputs_embeds column.") from None
        return as_records(fields | {EMBEDDINGS: embeddings[0]})

    gate_sets = tuple(replace(each, rows=[*map(with_embeddings, each.rows)]) for each in samples.gate_sets)
    return replace(samples, calibration=[*map(with_embeddings, samples.calibration)], gate_sets=gate_sets)
