"""Small models with every operator that takes quantized activations, and a view of the kernels that run them."""

from collections import Counter

import numpy as np
import onnx

from tests.support import graphs


def convolutional(folder, dtype=np.float32, opset=17):
    b = graphs.Builder(dtype=dtype)

    def conv(x, inputs, outputs, size, name, **more):
        weight = b.random.normal(0, 1.4 / size / inputs**0.5, (outputs, inputs, size, size))
        bias = b.random.normal(0, 0.2, outputs)
        return b.op("Conv", x, b.constant(weight, name), bias, pads=[size // 2] * 4, **more)

    x = b.op("Relu", conv(b.input("x", ["batch", 3, 16, 16]), 3, 16, 3, "stem"))
    x = b.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    inner = b.op("Clip", conv(x, 1, 16, 3, "depthwise", group=16), 0.0, 3.0)
    x = b.op("Relu", b.op("Add", x, conv(inner, 16, 16, 1, "pointwise")))
    gate = b.op("Sigmoid", conv(b.op("GlobalAveragePool", x), 16, 16, 1, "gate"))
    leaky = b.op("LeakyRelu", conv(x, 16, 16, 3, "leaky"), alpha=0.1)
    x = b.op("Concat", b.op("Mul", x, gate), b.op("Mul", leaky, 0.7), axis=1)
    x = b.op("AveragePool", x, kernel_shape=[4, 4], strides=[4, 4])
    x = b.op("Gather", b.op("Transpose", x, perm=[0, 1, 3, 2]), np.arange(32)[::-1], axis=1)
    weight, bias = b.constant(b.matrix(128, 24).T, "dense"), b.random.normal(0, 0.2, 24)
    x = b.op("Gemm", b.op("Reshape", x, [-1, 128]), weight, bias, transB=1)
    b.output(b.op("Add", b.linear(b.op("Relu", x), 24, 10, "last"), b.random.normal(0, 0.2, 10)), "y", ["batch", 10])
    return b.save(folder, opset=opset)


def with_body(folder, body, shape, result_shape):
    b = graphs.Builder()
    b.output(body(b, b.input("x", ["batch", *shape])), "y", ["batch", *result_shape])
    return b.save(folder)


def feeds(count, *shape, seed=0, dtype=np.float32):
    return [{"x": x.astype(dtype)} for x in np.random.default_rng(seed).normal(size=(count, 1, *shape))]


def kernels(folder):
    """The operators that ONNX Runtime runs, after its own fusions."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(folder.parent / "optimised.onnx")
    onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
    return Counter(node.op_type for node in graph.node)
