"""Run programs in ONNX Runtime."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from shards.decoder import Decoder
from shards.errors import InputError
from shards.spec import Program
from shards.tensors import INLINE_LIMIT, Reader

Values = dict[str, np.ndarray]
FATAL_ONLY = 4  # errors arrive as exceptions


class Runner:
    """A program, fed one row of tokens at a time."""

    def __init__(self, program: Program, decoder: Decoder, reader: Reader, threads: int, packed: bool = False) -> None:
        """Quantized kernels need their weights `packed`. For float ones that copy costs more time than it saves."""
        self.inputs = program.inputs
        self._program = program
        self._decoder = decoder
        self._reader = reader
        self._threads = threads
        self._packed = packed
        self._session: ort.InferenceSession | None = None
        self._buffers: dict[str, np.ndarray] = {}
        reader.hold(program.tensors)

    def run(self, ids: np.ndarray, carried: Mapping[str, np.ndarray], wanted: Sequence[str]) -> Values:
        values = {**carried, **self._decoder.feeds(ids, self.inputs)}
        missing = [name for name in dict.fromkeys(wanted) if name not in values]
        if missing:
            feeds = {name: values[name] for name in self.inputs}
            with explained():
                self._session = self._session or self._open(feeds)
                values.update(zip(missing, self._session.run(missing, feeds), strict=True))
        return {name: values[name] for name in wanted}

    def _open(self, feeds: Values) -> ort.InferenceSession:
        proto = onnx.ModelProto.FromString(self._program.proto)
        # Exporters often record no types inside the graph; the arrays themselves are always right.
        for name, array in feeds.items():
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            proto.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, [None] * array.ndim))
        declared = {initializer.name: initializer for initializer in proto.graph.initializer}
        for tensor in self._program.tensors:
            initializer, content = declared[tensor.name], self._reader.raw(tensor)
            if tensor.nbytes <= INLINE_LIMIT:
                initializer.ClearField("external_data")
                initializer.ClearField("data_location")
                initializer.raw_data = content.tobytes()
            else:
                self._buffers[onnx.external_data_helper.ExternalDataInfo(initializer).location] = content
        options = session_options(self._threads)
        options.add_session_config_entry("session.disable_prepacking", "0" if self._packed else "1")
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        if self._buffers:
            contents = list(self._buffers.values())
            options.add_external_initializers_from_files_in_memory(list(self._buffers), contents, [*map(len, contents)])
        return ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def matrix_product(size: int) -> Callable[[], object]:
    """One square product in the runtime, on one thread, to measure its speed with."""
    declared = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [size, size]) for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "x"], ["y"])], "", declared[:1], declared[1:])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    session = ort.InferenceSession(model.SerializeToString(), session_options(1), providers=["CPUExecutionProvider"])
    return partial(session.run, None, {"x": np.ones((size, size), np.float32)})


def session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY
    # Spinning threads would take the cores from the Gram update that follows each run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


@contextmanager
def explained() -> Iterator[None]:
    """Turn the runtime's refusal of a model into an error for its user."""
    refusals = (
        ort_errors.Fail,
        ort_errors.InvalidArgument,
        ort_errors.InvalidGraph,
        ort_errors.NotImplemented,
        ort_errors.RuntimeException,
    )
    try:
        yield
    except refusals as error:
        if "bad_alloc" in str(error) or "Failed to allocate" in str(error):
            raise MemoryError(str(error)) from None
        raise InputError(
            f"ONNX Runtime cannot run this model: {' '.join(str(error).split())} "
            "Check the export and --seq-len, or use --method rtn --no-validate, which never runs it."
        ) from None
