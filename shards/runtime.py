"""Run programs in ONNX Runtime."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime as ort

from algorithms.compute.device import Device
from shards.inference.sessions import explained, open_session
from shards.inputs.feeder import Batch, Feeder, Microbatch, Values
from shards.passes.to_fp32 import ALL_16_BIT, BF16, widen, widened
from shards.spec import Program, Weight
from shards.tensors import INLINE_LIMIT, Reader


class Runner:
    """A program, fed one microbatch at a time."""

    def __init__(
        self,
        program: Program,
        feeder: Feeder,
        reader: Reader,
        device: Device,
        quantized: bool = False,
        substitutes: Mapping[Weight, np.ndarray] | None = None,
    ) -> None:
        """A float program runs in fp32. A `quantized` one runs as it will for users, if the processor can.

        `substitutes` are fp32 `[K, N]` values to use in place of some weights.
        """
        self._substitutes = {
            weight.name: np.ascontiguousarray(W.T if weight.transposed else W).reshape(-1).view(np.uint8)
            for weight, W in (substitutes or {}).items()
        }
        self.inputs = program.inputs
        self._program = program
        self._feeder = feeder
        self._reader = reader
        self._device = device
        self._quantized = quantized
        self._narrow = BF16 if quantized else ALL_16_BIT
        self._session: ort.InferenceSession | None = None
        self._buffers: dict[str, np.ndarray] = {}
        reader.hold(tensor for tensor in program.tensors if tensor.name not in self._substitutes)

    def prepared(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        """The batches as `run` takes them, if that needs work on several at once."""
        return batches

    def run(self, microbatch: Microbatch, wanted: Sequence[str]) -> Microbatch:
        """The same samples, with the `wanted` values."""
        return self._run(microbatch, wanted, ())[0]

    def run_all(self, batch: Batch, wanted: Sequence[str]) -> Batch:
        return [self.run(microbatch, wanted) for microbatch in batch]

    def observe(self, batch: Batch, wanted: Sequence[str], observed: Sequence[str]) -> tuple[Batch, list[Values]]:
        """As `run_all`, and also each microbatch's `observed` values, left on the device where they were computed."""
        results = [self._run(microbatch, wanted, observed) for microbatch in batch]
        return [microbatch for microbatch, _ in results], [on_device for _, on_device in results]

    def _run(self, microbatch: Microbatch, wanted: Sequence[str], observed: Sequence[str]) -> tuple[Microbatch, Values]:
        device = self._device
        on_host = microbatch.values | self._feeder.feeds(microbatch.samples, self.inputs)
        on_device = {name: device.xp.asarray(on_host[name]) for name in observed if name in on_host}
        if missing := [name for name in dict.fromkeys([*wanted, *observed]) if name not in on_host]:
            feeds = {name: np.require(widened(on_host[name], self._narrow), requirements="C") for name in self.inputs}
            with explained(self._feeder.remedy(microbatch.samples)):
                self._session = self._session or self._open(feeds)
                binding = self._session.io_binding()
                for name, array in feeds.items():
                    binding.bind_cpu_input(name, array)
                for name in missing:
                    binding.bind_output(name, device.name if name in observed else "cpu")
                self._session.run_with_iobinding(binding)
                binding.synchronize_outputs()
                for name, output in zip(missing, binding.get_outputs(), strict=True):
                    if name in observed:
                        on_device[name] = device.xp.from_dlpack(output)
                    else:
                        on_host[name] = output.numpy()
        values = {name: on_host[name] if name in on_host else device.to_host(on_device[name]) for name in wanted}
        return microbatch._replace(values=values), on_device

    def _open(self, feeds: Values) -> ort.InferenceSession:
        proto = onnx.ModelProto.FromString(self._program.proto)
        # Exporters often record no types inside the graph; the arrays themselves are always right.
        for name, array in feeds.items():
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            proto.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, [None] * array.ndim))
        widen(proto.graph, self._narrow)
        declared = {initializer.name: initializer for initializer in proto.graph.initializer}
        for tensor in self._program.tensors:
            initializer, content = declared[tensor.name], self._substitutes.get(tensor.name)
            if content is None:
                content = self._reader.raw(tensor)
                if tensor.dtype in self._narrow:
                    content = widened(content.view(tensor.dtype), self._narrow).view(np.uint8)
            if tensor.nbytes <= INLINE_LIMIT:
                initializer.ClearField("external_data")
                initializer.ClearField("data_location")
                initializer.raw_data = content.tobytes()
            else:
                self._buffers[onnx.external_data_helper.ExternalDataInfo(initializer).location] = content
        options = ort.SessionOptions()
        # Quantized kernels need their weights packed. For float ones that copy costs more time than it saves.
        options.add_session_config_entry("session.disable_prepacking", "0" if self._quantized else "1")
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        if self._buffers:
            contents = list(self._buffers.values())
            options.add_external_initializers_from_files_in_memory(list(self._buffers), contents, [*map(len, contents)])
        return open_session(proto.SerializeToString(), self._device, options, self._program.qdq_level)
