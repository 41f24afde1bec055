"""Split a fused query, key and value projection, so that mixed precision can widen the small, touchy parts alone."""

from itertools import accumulate, pairwise

import onnx_ir as ir

from shards.graph.editor import Editor
from shards.graph.onnx_graph import OTHER_NAMES, ROW_BYTES, is_fed, is_standard, name_of


def unfuse(model: ir.Model) -> None:
    """Each part is a view of some columns of the stored weight, so nothing is read."""
    editor = Editor(model)
    for node in [node for node in model.graph if is_standard(node, "MatMul")]:
        activation, whole = node.inputs
        tensor = whole.const_value if whole and len(whole.uses()) == 1 and not is_fed(whole) else None
        if whole is None or not isinstance(tensor, ir.ExternalTensor) or len(tensor.shape) != 2:
            continue
        (k, n), item = tensor.shape.numpy(), tensor.dtype.bitwidth // 8
        if not (widths := _packed_widths(node.outputs[0], n)):
            continue
        products = []
        for letter, (start, stop) in zip("qkv", pairwise([0, *accumulate(widths)]), strict=True):
            name, shape = editor.unique(f"{whole.name}.{letter}"), ir.Shape((k, stop - start))
            offset = (tensor.offset or 0) + start * item
            view = ir.ExternalTensor(
                tensor.location, offset, k * (stop - start) * item, tensor.dtype, shape=shape, name=name
            )
            view.meta[ROW_BYTES] = n * item
            part = ir.val(name, tensor.dtype, shape, const_value=view)
            part.meta[OTHER_NAMES] = [name_of(whole), node.name or name]
            model.graph.register_initializer(part)
            products.append(editor.insert(node, "MatMul", [activation, part], f"{name}.output"))
        editor.replace(node, editor.insert(node, "Concat", products, f"{whole.name}.joined", {"axis": -1}))


def _packed_widths(value: ir.Value, n: int) -> list[int]:
    """Those of the query, key and value, if `value` is all three of an attention node's, perhaps before a bias."""
    for reader, index in value.uses():
        if is_standard(reader, "Add") and any(other and other.is_initializer() for other in reader.inputs):
            return _packed_widths(reader.outputs[0], n)
        if reader.op_type == "GroupQueryAttention" and index == 0 and not any(reader.inputs[1:3]):
            heads, shared = (reader.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads"))
            return [n * count // (heads + 2 * shared) for count in (heads, shared, shared)]
    return []
