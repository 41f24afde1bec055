"""An MoE node's arithmetic in NumPy. It shows what the operator hides: each expert's tokens and hidden values."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from shards.graph.onnx_graph import is_fed, name_of, stored
from shards.readahead import ahead
from shards.tensors import Reader, TensorRef

ATTRIBUTES = {
    "activation_alpha", "activation_beta", "activation_type", "k", "normalize_routing_weights", "swiglu_fusion",
    "swiglu_limit",
}  # fmt: skip


@dataclass(frozen=True)
class Expert:
    """Its matrices are `[K, N]`. In `up`, a gate's columns alternate with those that it multiplies."""

    up: np.ndarray
    down: np.ndarray
    up_bias: np.ndarray | float = 0
    down_bias: np.ndarray | float = 0


@dataclass(frozen=True)
class Mixture:
    """An MoE node whose experts are SwiGLU layers. The first three fields name its values."""

    tokens: str
    router: str
    output: str
    up: TensorRef  # [experts, outputs, inputs], as `down` is
    down: TensorRef
    biases: tuple[TensorRef | None, TensorRef | None]
    top_k: int
    normalizes: bool
    alpha: float
    beta: float
    limit: float

    @classmethod
    def of(cls, node: ir.Node) -> Mixture | None:
        """None for any other node, and for a form that is left to the runtime."""
        if node.op_type != "MoE":
            return None
        attributes, (tokens, router, *constants) = node.attributes, (*node.inputs, *[None] * 6)[:8]
        is_swiglu = attributes.get_string("activation_type") == "swiglu" and attributes.get_int("swiglu_fusion") == 1
        is_rare = any(attribute.value for name, attribute in attributes.items() if name not in ATTRIBUTES)
        is_constant = all(value.const_value is not None and not is_fed(value) for value in constants if value)
        if not tokens or not router or constants[4] or not is_swiglu or is_rare or not is_constant:
            return None
        up, up_bias, down, down_bias = (stored(value) if value else None for value in constants[:4])
        if not up or not down or len(up.shape) != 3 or up.shape[1:] != (2 * down.shape[2], down.shape[1]):
            return None
        return cls(
            name_of(tokens),
            name_of(router),
            name_of(node.outputs[0]),
            up,
            down,
            (up_bias, down_bias),
            top_k=attributes.get_int("k", 1),
            normalizes=bool(attributes.get_int("normalize_routing_weights")),
            alpha=attributes.get_float("activation_alpha", 1),
            beta=attributes.get_float("activation_beta", 0),
            limit=attributes.get_float("swiglu_limit", np.inf),
        )

    @property
    def count(self) -> int:
        return self.up.shape[0]

    @property
    def width(self) -> int:
        return self.up.shape[2]

    @property
    def parameters(self) -> int:
        """Of one expert."""
        return 3 * self.width * self.down.shape[2]

    def expert(self, number: int, reader: Reader) -> Expert:
        return Expert(_own(self.up, number, reader), _own(self.down, number, reader), *self.biases_of(number, reader))

    def biases_of(self, number: int, reader: Reader) -> list[np.ndarray | float]:
        return [_own(bias, number, reader) if bias else 0 for bias in self.biases]

    def shares(self, logits: np.ndarray) -> np.ndarray:
        """`[tokens, experts]`: what each expert's output is multiplied by. It is 0 for those that are not chosen."""
        logits = logits.reshape(-1, self.count)
        likelihoods = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : self.top_k]
        shares = np.zeros_like(likelihoods)
        np.put_along_axis(shares, chosen, np.take_along_axis(likelihoods, chosen, axis=1), axis=1)
        return shares / (shares if self.normalizes else likelihoods).sum(axis=1, keepdims=True)

    def hidden(self, X: np.ndarray, expert: Expert) -> np.ndarray:
        """The input of its down projection."""
        both = X @ expert.up + expert.up_bias
        gate, linear = np.minimum(both[:, ::2], self.limit), both[:, 1::2].clip(-self.limit, self.limit)
        with np.errstate(over="ignore"):
            return gate / (1 + np.exp(-self.alpha * gate)) * (linear + self.beta)

    def response(self, X: np.ndarray, expert: Expert) -> np.ndarray:
        return self.hidden(X, expert) @ expert.down + expert.down_bias

    def mix(self, X: np.ndarray, logits: np.ndarray, reader: Reader, threads: int) -> np.ndarray:
        """The node's output for `[tokens, width]`. Experts are added in order, so threads do not change the sums."""
        shares, total = self.shares(logits), np.zeros_like(X)

        def share_of(number: int) -> tuple[np.ndarray, np.ndarray]:
            routed = np.flatnonzero(shares[:, number])
            with np.errstate(invalid="ignore", over="ignore"):  # the next site names the sample
                return routed, self.response(X[routed], self.expert(number, reader)) * shares[routed, number, None]

        for routed, part in ahead(share_of, np.flatnonzero(shares.any(axis=0)).tolist(), threads + reader.reads_ahead):
            total[routed] += part
        return total


def _own(stacked: TensorRef, number: int, reader: Reader) -> np.ndarray:
    size = stacked.nbytes // stacked.shape[0]
    values = reader.raw(stacked, number * size, (number + 1) * size).view(stacked.dtype)
    return values.astype(np.float32, copy=False).reshape(stacked.shape[1:]).T
