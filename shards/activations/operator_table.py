"""The one table of operators that can work on quantized activations."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from shards.graph.editor import CONTRIB


@dataclass(frozen=True)
class Operator:
    """A product may have a weight and a float output. Others that compute need codes on both sides.

    One that moves or selects data keeps its input's scale, and one that bounds it folds into the range before it.
    """

    role: Literal["product", "computes", "moves", "bounds"]
    integer: str = ""  # its form in qoperator
    domain: str = CONTRIB  # of that form
    operands: int | None = 1  # how many of its first inputs are data; None for all
    fixed_range: tuple[float, float] | None = None  # of its output
    gives_indices: bool = False


MOVES = Operator("moves")
OPERATORS = {
    "MatMul": Operator("product", "QLinearMatMul", "", operands=2),
    "Gemm": Operator("product", "QGemm"),
    "Conv": Operator("product", "QLinearConv", ""),
    "Attention": Operator("product", "QAttention"),
    "Add": Operator("computes", "QLinearAdd", operands=2),
    "Mul": Operator("computes", "QLinearMul", operands=2),
    "Concat": Operator("computes", "QLinearConcat", operands=None),
    "AveragePool": Operator("computes", "QLinearAveragePool"),
    "GlobalAveragePool": Operator("computes", "QLinearGlobalAveragePool"),
    "Sigmoid": Operator("computes", "QLinearSigmoid"),
    "LeakyRelu": Operator("computes", "QLinearLeakyRelu"),
    # The kernel divides by a whole number of steps.
    "Softmax": Operator("computes", "QLinearSoftmax", fixed_range=(0, 255 / 256)),
    "Relu": Operator("bounds"),
    "Clip": Operator("bounds"),
    "ArgMax": Operator("moves", gives_indices=True),
    **dict.fromkeys(("Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"), MOVES),
}
QUANTIZABLE = tuple(name for name, entry in OPERATORS.items() if entry.role in ("product", "computes"))
# Those of Attention's that QAttention has too.
ATTENTION_ATTRIBUTES = {"num_heads", "unidirectional", "scale", "mask_filter_value"}
ATTENTION_INPUTS = 5


def operator_of(node: ir.Node) -> Operator | None:
    return OPERATORS.get(node.op_type) if node.domain == (CONTRIB if node.op_type == "Attention" else "") else None


def has_role(node: ir.Node, role: str) -> bool:
    return (entry := operator_of(node)) is not None and entry.role == role


def operands_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: OPERATORS[node.op_type].operands] if value is not None]


def bias_of(node: ir.Node) -> ir.Value | None:
    """That of a Gemm, Conv or Attention."""
    return node.inputs[2] if len(node.inputs) > 2 else None


def fits_qattention(node: ir.Node) -> bool:
    plain = node.attributes.keys() <= ATTENTION_ATTRIBUTES and not any(node.inputs[ATTENTION_INPUTS:])
    return plain and bias_of(node) is not None


def label_of(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or ""


def names_of(node: ir.Node) -> list[str]:
    """What a pattern may know a node by."""
    return [label_of(node), node.op_type]
