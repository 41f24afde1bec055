"""How to feed a model whose samples are tensors, not rows of tokens to predict from."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from shards.graph.onnx_graph import is_standard, name_of, stored
from shards.inputs import detect
from shards.inputs.caches import Heads, cannot_feed
from shards.inputs.feeder import Feeder, Input
from shards.views import ENCODER, ENCODER_STATES

LABEL = "true label"  # the field of a sample that holds it


@dataclass(frozen=True)
class TensorFeeder(Feeder):
    """A sample is one record, with a field for each input as the graph takes it."""

    @property
    def fed(self) -> list[Input]:
        """The inputs that a sample holds."""
        return [spec for spec in self.inputs if spec.role not in ("cache", "cached", "kept")]

    def remedy(self, samples: np.ndarray) -> str:
        shapes = (
            f"{spec.name.removeprefix(ENCODER)!r} has shape {list(samples.dtype[spec.name].shape)}, for {shown(spec)}"
            for spec in self.fed
        )
        return f"Check the data's open dimensions against what the model was trained on: {'; '.join(shapes)}."

    def _feed(self, spec: Input, samples: np.ndarray, past_length: int) -> np.ndarray:
        if spec.role == "cache":
            return spec.empty(len(samples))
        if spec.role == "kept":
            return spec.arranged(samples[self.named("tokens", "embeddings")[0]][0])
        values = samples[spec.name]
        return np.array(np.concatenate(values) if len(samples) > 1 else values[0], spec.dtype)


def is_language_model(graph: ir.Graph, has_head: bool, can_embed: bool) -> bool:
    """Whether it predicts tokens from tokens, and not from sound, pictures or embeddings that the data must hold."""
    floats = [name_of(v) for v in detect.free_inputs(graph) if v.dtype and v.dtype.is_floating_point()]
    perceives = any(name.startswith(ENCODER) or name in (ENCODER_STATES, "pixel_values") for name in floats)
    return has_head and not perceives and (can_embed or bool(detect.token_inputs(graph)))


def read_tensor_feeder(graph: ir.Graph, heads: Heads, context_length: int | None) -> TensorFeeder:
    values, tokens = detect.free_inputs(graph), detect.token_inputs(graph)
    # Another kind of model, such as a streaming one, takes its states from the data.
    carried = [value for value in values if (detect.rank(value) or 0) >= 4 and name_of(value).startswith("past")]
    if embeddings := detect.embeddings_input(graph):
        carried = detect.carried_inputs(graph, embeddings)
    caches, inputs = detect.read_caches(graph, carried, heads), []
    for value in values:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.is_string():
            raise cannot_feed(f"The model's input {value.name!r} is not a tensor of numbers")
        name, dtype = name_of(value), value.type.dtype.numpy()
        if value in caches:
            inputs.append(caches[value])
            continue
        role = "tokens" if value in tokens else detect.named_role(value)
        ranks = detect.RANKS.get(role, (2,)) if role and embeddings else (2,)
        if role is None or (role != "cached" and not ((tokens or embeddings) and detect.rank(value) in ranks)):
            role = "given"
        inputs.append(Input(name, role, dtype, shape=_shape_of(value), axes=detect.axes_of(value, role)))
    # Only its name tells a batch from an axis of time or of nodes, along which samples must not be joined or split.
    batched = all(spec.shape and "batch" in str(spec.shape[0]).lower() for spec in inputs if "cache" not in spec.role)
    return TensorFeeder(tuple(inputs), name_of(detect.main_output(graph)), context_length, takes_batches=batched)


def _shape_of(value: ir.Value) -> tuple[int | str, ...] | None:
    """As declared, but exporters often leave channels open that a weight fixes."""
    if value.shape is None:
        return None
    shape = [dim if isinstance(dim, int) else dim.value or "?" for dim in value.shape]
    for node, index in value.uses():
        if index == 0 and is_standard(node, "Conv", "MatMul") and node.inputs[1] and node.inputs[1].is_initializer():
            weight = stored(node.inputs[1]).shape
            if node.op_type == "Conv":
                shape[1] = weight[1] * (node.attributes.get_int("group") or 1)
            else:
                shape[-1] = weight[-2:][0]
    return tuple(shape)


def shown(spec: Input) -> str:
    return "[...]" if spec.shape is None else f"[{', '.join(map(str, spec.shape))}]"
