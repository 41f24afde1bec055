"""How to feed a model whose samples are tensors, not rows of tokens to predict from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from shards import interface
from shards.decoder import Decoder, Input
from shards.errors import InputError
from shards.graph import is_standard, name_of, stored
from shards.views import ENCODER, ENCODER_STATES

LABEL = "true label"  # the field of a sample that holds it


@dataclass(frozen=True)
class Signature(Decoder):
    """A sample is one record, with a field for each input as the graph takes it. `ids` are arrays of such records."""

    @property
    def fed(self) -> list[Input]:
        """The inputs that a sample holds."""
        return [spec for spec in self.inputs if spec.role not in ("cache", "cached")]

    def remedy(self, ids: np.ndarray) -> str:
        shapes = (
            f"{spec.name.removeprefix(ENCODER)!r} has shape {list(ids.dtype[spec.name].shape)}, for {shown(spec)}"
            for spec in self.fed
        )
        return f"Check the data's open dimensions against what the model was trained on: {'; '.join(shapes)}."

    def feeds(
        self,
        ids: np.ndarray,
        wanted: Collection[str] | None = None,
        past: Mapping[str, np.ndarray] | None = None,
        past_length: int = 0,
    ) -> dict[str, np.ndarray]:
        feeds = {}
        for spec in self.inputs:
            if wanted is not None and spec.name not in wanted:
                continue
            if spec.role == "cached":
                feeds[spec.name] = np.array([past_length > 0], spec.dtype)
            elif spec.role == "cache":
                feeds[spec.name] = past[spec.name] if past else np.zeros((len(ids), *spec.empty_shape[1:]), spec.dtype)
            else:
                values = ids[spec.name]
                feeds[spec.name] = np.array(np.concatenate(values) if len(ids) > 1 else values[0], spec.dtype)
        return feeds


def is_language_model(graph: ir.Graph, has_head: bool) -> bool:
    """Whether it predicts tokens from tokens, and not from sound or pictures."""
    floats = [name_of(v) for v in interface.free_inputs(graph) if v.dtype and v.dtype.is_floating_point()]
    perceives = any(name.startswith(ENCODER) or name in (ENCODER_STATES, "pixel_values") for name in floats)
    return has_head and not perceives


def read_signature(graph: ir.Graph, head_size: int | None, context_length: int | None) -> Signature:
    values, tokens = interface.free_inputs(graph), interface.token_inputs(graph)
    caches = [value for value in values if interface.rank(value) == 4 and name_of(value).startswith("past")]
    presents, inputs = interface.presents(graph, caches), []
    for value in values:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.is_string():
            raise InputError(
                f"The model's input {value.name!r} is not a tensor of numbers, so it cannot be calibrated or "
                "validated. Use --method rtn --no-validate."
            )
        name, dtype = name_of(value), value.type.dtype.numpy()
        if value in caches:
            empty = interface.empty_cache_shape(value, head_size)
            inputs.append(Input(name, "cache", dtype, empty, presents.get(value)))
            continue
        role = "tokens" if value in tokens else interface.named_role(value)
        if role != "cached" and not (tokens and interface.rank(value) == 2):
            role = None
        inputs.append(Input(name, role or "given", dtype, shape=_shape_of(value)))
    # Only its name tells a batch from an axis of time or of nodes, along which samples must not be joined or split.
    batched = all(spec.shape and "batch" in str(spec.shape[0]).lower() for spec in inputs if "cache" not in spec.role)
    return Signature(
        tuple(inputs), name_of(interface.main_output(graph)), context_length, fixed_length=None, takes_batches=batched
    )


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
