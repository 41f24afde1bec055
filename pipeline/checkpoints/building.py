"""Choose a builder for a checkpoint's family, and check what it makes. This runs in a process of its own."""

import io
import json
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from tokenizers import Tokenizer, models
from tqdm import tqdm

from algorithms.compute.device import CPU
from algorithms.metrics.sampling import relative_error
from pipeline.checkpoints import graphs, with_genai
from pipeline.checkpoints.loading import UNKNOWN_REMEDY, listed, load_model, read_config, unused_weights
from pipeline.checkpoints.miniature import TOKENS, Miniature, make_miniature
from pipeline.checkpoints.orders import Built, Order, Workshop
from pipeline.models.feeders import token_feeder_of
from pipeline.models.source import GENAI_CONFIG, GRAPH_FILE, TOKENIZER_FILE, Source, WeightFiles
from shards.errors import InputError, RefusedError
from shards.inference.chained_model import Chain, ChainSession
from shards.inference.whole_model import WholeModel

# By mobius's name for each: its section of genai_config.json, and its file.
FELLOWS = {"vision_encoder": ("vision", "vision.onnx"), "embedding": ("embedding", "embedding.onnx")}
TOKENIZERS = (TOKENIZER_FILE, "tokenizer.model", "vocab.json")
# onnxruntime-genai's builder insists on a tokenizer.
STAND_IN = {TOKENIZER_FILE: Tokenizer(models.BPE()).to_str().encode()}
LARGEST_MISS = 0.02  # of a miniature's logits, for a typical token

type Builder = Callable[[Workshop], ir.Model | None]


def build(order: Order) -> Built:
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which this process would leave behind
    with (
        tempfile.TemporaryDirectory(prefix="shardquant-") as scratch,
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        has_tokenizer, notes = not order.files.keys().isdisjoint(TOKENIZERS), list[str]()
        shop = _workshop(
            order if has_tokenizer else replace(order, files=order.files | STAND_IN), Path(scratch, "real")
        )
        built = _graphs(shop, notes)
        files = {path.name: path.read_bytes() for path in sorted(shop.output.iterdir()) if path.is_file()}
    if not has_tokenizer:
        files = {name: files[name] for name in (GENAI_CONFIG, "processor_config.json") if name in files}
    made = io.BytesIO()
    contents = {name: graphs.serialized(graph, made) for name, graph in built.items()}
    return Built(contents, made.getvalue(), files, notes)


def _workshop(order: Order, home: Path) -> Workshop:
    folder = home / "checkpoint"
    folder.mkdir(parents=True)
    for name, content in order.files.items():
        (folder / name).write_bytes(content)
    return Workshop(order, load_model(read_config(folder), order.tensors), folder, home / "output")


def _graphs(shop: Workshop, notes: list[str]) -> dict[str, ir.Model]:
    """onnxruntime-genai's builder comes first, since it is quicker and its graphs decode faster."""
    config, causes = shop.model.config, []
    try:
        miniature = make_miniature(config, shop.folder.with_name("miniature"))
    except Exception:  # each family has its own rules for its sizes
        miniature = None
    for name, builder in (("onnxruntime-genai", with_genai.build_decoder), ("mobius", _by_mobius)):
        try:
            is_compared = miniature is not None and _compare(builder, miniature, shop)
            built = _with_fellows(shop, notes) if builder is with_genai.build_decoder else None
            if not built and (decoder := builder(shop)):
                built = {GRAPH_FILE: _mended(decoder, shop.model)}
        except Exception as error:  # the builders have no class of their own
            causes.append(f"with {name}, {_cause(error)}")
            continue
        if built and (is_compared or builder is with_genai.build_decoder):
            return built
        if built:  # mobius takes many a family for a like one, so its word is not enough
            causes.append(f"with {name}, no miniature of it could be made to check the graph")
    cause = "; ".join(causes) or "no graph builder knows it"
    raise InputError(f"Its family, {config.model_type}, cannot be built ({cause}).", UNKNOWN_REMEDY)


def _compare(builder: Builder, miniature: Miniature, shop: Workshop) -> bool:
    """Raises if the builder gets the miniature wrong. False if it cannot build it."""
    files = STAND_IN | {"config.json": miniature.folder.read("config.json")}
    try:
        order = Order(files, miniature.tensors, "cpu", is_fp16=False, ends_in_fp16=False, wants_fellows=False)
        small = _workshop(order, Path(tempfile.mkdtemp(dir=shop.folder.parent)))
        if (decoder := builder(small)) is None:
            return False
        made = io.BytesIO()
        content = graphs.serialized(_mended(decoder, small.model), made)
    except Exception:  # the real checkpoint shows whether that is the builder's fault, or the sizes'
        return False
    source = Source(
        miniature.folder, {GRAPH_FILE: content}, {}, {GENAI_CONFIG: (small.output / GENAI_CONFIG).read_bytes()}
    )
    (graph,), weights = source.load(), WeightFiles(miniature.folder, made=made.getvalue())
    model = WholeModel([ChainSession(Chain.of(graph, sys.maxsize, 1), weights, CPU)], token_feeder_of(graph, source))
    # One token near a tie between two experts proves nothing.
    miss = np.median([*map(relative_error, model.logits(TOKENS), miniature.logits, strict=True)]) ** 0.5
    if not miss <= LARGEST_MISS:
        raise NotImplementedError(f"a miniature's logits are {miss:.0%} away from those of transformers")
    return True


def _by_mobius(shop: Workshop) -> ir.Model | None:
    from pipeline.checkpoints import with_mobius  # slow to import

    return with_mobius.build_decoder(shop)


def _with_fellows(shop: Workshop, notes: list[str]) -> dict[str, ir.Model] | None:
    """A multimodal model's decoder, which takes embeddings, with the graphs that make them from tokens and pictures."""
    if not hasattr(shop.model.config, "vision_config"):
        return None
    if not shop.order.wants_fellows:
        notes.append("Only the text decoder is built, since this layout has no place for the vision encoder")
        return None
    from pipeline.checkpoints import with_mobius  # slow to import

    apart = replace(shop, output=shop.output.with_name("fellows"))
    try:
        fellows = with_mobius.build_graphs(apart, FELLOWS, shop.order.ends_in_fp16)
    except Exception as error:  # the builders have no class of their own
        notes.append(f"Only the text decoder is built, since the vision encoder cannot be ({_cause(error)})")
        return None
    if (decoder := with_genai.build_decoder(shop, takes_embeddings=True)) is None:
        return None
    built = {GRAPH_FILE: _mended(decoder, shop.model, takes_embeddings=True)}
    config, theirs = (json.loads((each.output / GENAI_CONFIG).read_bytes()) for each in (shop, apart))
    for name, (section, file) in FELLOWS.items():
        built[file] = fellows[name]
        config["model"][section] = theirs["model"][section] | {"filename": file}
    config["model"] |= {key: value for key, value in theirs["model"].items() if key not in config["model"]}
    config["model"]["type"] = shop.model.config.model_type  # the builder leaves the underscores out of some
    (apart.output / config["model"]["vision"]["config_filename"]).copy_into(shop.output)
    (shop.output / GENAI_CONFIG).write_text(json.dumps(config, indent=4))
    return built


def _mended(decoder: ir.Model, model: Any, takes_embeddings: bool = False) -> ir.Model:
    table = [model.get_input_embeddings().weight.recipe] if takes_embeddings else []
    if unused := unused_weights(model, [*graphs.recipes_in(decoder), *table]):
        raise NotImplementedError(f"the graph leaves out {listed(unused)}")
    graphs.set_windows(decoder, model.config.get_text_config())
    graphs.set_attention_scales(decoder, model.get_decoder())
    graphs.pad_value_heads(decoder)
    return decoder


def _cause(error: Exception) -> str:
    text = " ".join((error.problem if isinstance(error, InputError) else str(error)).split())[:200].rstrip(".")
    return text if isinstance(error, NotImplementedError | RefusedError) else f"{type(error).__name__}: {text}"
