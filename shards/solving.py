"""From a shard's weights and statistics to its packed tensors."""

from collections.abc import Iterator

import numpy as np

from algorithms import gptq, rtn
from algorithms.device import Device
from algorithms.equalize import channel_gains
from algorithms.gram import Gram
from algorithms.tiles import for_each, tiles
from shards import packing
from shards.errors import InputError
from shards.spec import Shard, Site, Weight, result_key
from shards.tensors import Reader

Results = Iterator[tuple[str, np.ndarray]]
BAND_ITEMS = 2**21


def solve(shard: Shard, grams: dict[str, Gram], reader: Reader, device: Device) -> Results:
    """Yield each solved tensor with its key. `grams` is emptied as it is used, to free the memory."""
    gains = {site.activation: _gains(site, grams[site.activation], reader) for site in shard.sites}
    column_gains = {site.producer: gains[site.activation] for site in shard.sites if site.producer}
    for site in shard.sites:
        yield from _solve_site(site, grams, gains[site.activation], column_gains, reader, device)
    for weight in shard.plain:
        yield from _keyed(weight, _round(weight, reader, device.threads))


def saw_no_signal(gram: Gram) -> bool:
    return not gram.energy.any()


def _solve_site(
    site: Site,
    grams: dict[str, Gram],
    gains: np.ndarray,
    column_gains: dict[str, np.ndarray],
    reader: Reader,
    device: Device,
) -> Results:
    grid = site.weights[0].grid
    gram = grams.pop(site.activation)
    solver = None if saw_no_signal(gram) else gptq.Solver(gram, gains, grid, device)
    del gram
    for weight in site.weights:
        W = _matrix(weight, reader)
        if weight.name in column_gains:
            W = W / column_gains[weight.name]
        parts = packing.allocate(weight)
        packing.pack_into(parts, solver.quantize(W) if solver else rtn.quantize(W, grid), grid.bits)
        yield from _keyed(weight, parts)
    vectors = [np.ones(site.k, grid.scale_type)] if site.needs_mul else [reader.array(v) for v in site.vectors]
    for index, vector in enumerate(vectors):
        yield result_key(f"vector{index}", site.activation), (vector / gains).astype(vector.dtype)


def _gains(site: Site, gram: Gram, reader: Reader) -> np.ndarray:
    matrices = (_finite(weight, _matrix(weight, reader)) for weight in site.weights)
    gains = channel_gains(gram.energy, matrices)
    # The graph stores the inverse in the model's own type, so the gain is the inverse of that.
    return 1 / (1 / gains).astype(site.weights[0].grid.scale_type).astype(np.float32)


def _round(weight: Weight, reader: Reader, threads: int) -> dict[str, np.ndarray]:
    """Round a band of stored rows at a time, so that even a token table is never in memory whole."""
    grid, parts = weight.grid, packing.allocate(weight)

    def round_band(rows: slice) -> None:
        band = _finite(weight, reader.rows(weight.tensor, rows))
        if weight.transposed:
            packing.pack_into(parts, rtn.quantize(band.T, grid), grid.bits, first_column=rows.start)
        else:
            packing.pack_into(parts, rtn.quantize(band, grid), grid.bits, first_block=rows.start // grid.block_size)

    stored_rows, width = weight.tensor.shape
    whole_bytes = grid.block_size * 8 // grid.bits  # rows whose zero points fill one byte
    for_each(round_band, tiles(stored_rows, max(1, BAND_ITEMS // width // whole_bytes) * whole_bytes), threads)
    return parts


def _matrix(weight: Weight, reader: Reader) -> np.ndarray:
    matrix = reader.array(weight.tensor).astype(np.float32, copy=False)
    return matrix.T if weight.transposed else matrix


def _finite(weight: Weight, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(f"The weight {weight.name!r} holds NaN or infinite values. Export the model again.")
    return values


def _keyed(weight: Weight, parts: dict[str, np.ndarray]) -> Results:
    return ((result_key(part, weight.name), array) for part, array in parts.items())
