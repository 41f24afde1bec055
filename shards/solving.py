"""From a shard's weights and statistics to its packed tensors."""

from collections.abc import Iterator

import numpy as np

from algorithms import gptq, rtn
from algorithms.device import Device
from algorithms.equalize import channel_gains
from algorithms.gram import Gram
from algorithms.tiles import for_each, tiles
from shards.errors import InputError
from shards.packing import packer_for
from shards.spec import Shard, Site, Weight, result_key
from shards.tensors import Reader

Results = Iterator[tuple[str, np.ndarray]]
BAND_ITEMS = 2**21
FEWEST_ROUTED_TOKENS = 32


def solve(shard: Shard, grams: dict[str, Gram], reader: Reader, device: Device) -> Results:
    """Yield each solved tensor with its key. A site with no Gram matrix is rounded.

    `grams` is emptied as it is used, to free the memory.
    """
    gains = {site.activation: _gains(site, grams.get(site.activation), reader) for site in shard.sites}
    column_gains = {site.producer: gains[site.activation] for site in shard.sites if site.producer}
    for site in shard.sites:
        yield from _solve_site(site, grams, gains[site.activation], column_gains, reader, device)
    for weight in shard.plain:
        yield from _keyed(weight, _round(weight, reader, device.threads))


def objection_to(gram: Gram, all_tokens: int) -> str | None:
    """Why a site is better rounded than solved."""
    if gram.tokens < min(FEWEST_ROUTED_TOKENS, all_tokens):
        return f"only {gram.tokens} tokens were routed to it"
    return None if gram.energy.any() else "its input was always zero"


def _solve_site(
    site: Site,
    grams: dict[str, Gram],
    gains: np.ndarray,
    column_gains: dict[str, np.ndarray],
    reader: Reader,
    device: Device,
) -> Results:
    grid = site.weights[0].grid
    gram = grams.pop(site.activation, None)
    solver = None if gram is None else gptq.Solver(gram, gains, grid, device)
    del gram
    for weight in site.weights:
        W = _matrix(weight, reader)
        if weight.name in column_gains:
            W = W / column_gains[weight.name]
        packer = packer_for(weight)
        packer.put(solver.quantize(W) if solver else rtn.quantize(W, grid))
        yield from _keyed(weight, packer.parts())
    vectors = [np.ones(site.k, site.weights[0].tensor.dtype)] if site.needs_mul else map(reader.array, site.vectors)
    for index, vector in enumerate(vectors):
        yield result_key(f"vector{index}", site.activation), (vector / gains).astype(vector.dtype)


def _gains(site: Site, gram: Gram | None, reader: Reader) -> np.ndarray:
    matrices = (_finite(weight, _matrix(weight, reader)) for weight in site.weights)
    gains = channel_gains(np.zeros(site.k) if gram is None else gram.energy, matrices)
    # The graph stores the inverse in the model's own type, so the gain is the inverse of that.
    return 1 / (1 / gains).astype(site.weights[0].grid.scale_type).astype(np.float32)


def _round(weight: Weight, reader: Reader, threads: int) -> dict[str, np.ndarray]:
    """Round a band of stored rows at a time, so that even a token table is never in memory whole."""
    grid, packer = weight.grid, packer_for(weight)

    def round_band(rows: slice) -> None:
        band = _finite(weight, reader.rows(weight.tensor, rows))
        if weight.transposed:
            packer.put(rtn.quantize(band.T, grid), first_column=rows.start)
        else:
            packer.put(rtn.quantize(band, grid), first_block=rows.start // grid.block_size)

    stored_rows, width = weight.tensor.shape
    whole_bytes = grid.block_size * 8 // grid.bits  # rows whose zero points fill one byte
    for_each(
        round_band,
        tiles(stored_rows, max(1, BAND_ITEMS // width // whole_bytes) * whole_bytes),
        threads + reader.reads_ahead,
    )
    return packer.parts()


def _matrix(weight: Weight, reader: Reader) -> np.ndarray:
    matrix = reader.array(weight.tensor).astype(np.float32, copy=False)
    return matrix.T if weight.transposed else matrix


def _finite(weight: Weight, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(f"The weight {weight.name!r} holds NaN or infinite values. Export the model again.")
    return values


def _keyed(weight: Weight, parts: dict[str, np.ndarray]) -> Results:
    return ((result_key(part, weight.name), array) for part, array in parts.items())
