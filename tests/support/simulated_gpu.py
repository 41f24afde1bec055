"""A simulation of a GPU: a stand-in for CuPy, and one for the compiler that runs a kernel's threads in turn, in Python.

Like CuPy, the stand-in refuses to mix its arrays with NumPy's. It shows nothing about speed, streams or cuBLAS.
Run it as a script; the arguments are shardquant's.
"""

import operator
import sys
from types import SimpleNamespace

import numpy as np

FUNCTIONS = """abs clip concatenate copysign einsum empty fill_diagonal frexp ldexp maximum multiply ones rint stack
tril where zeros"""
METHODS = "astype copy diagonal reshape sum transpose"
OPERATORS = "add sub mul truediv matmul gt iadd isub imul getitem setitem"


class Array:
    __array_ufunc__ = None

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __array__(self, *arguments, **options):
        raise TypeError("implicit copy to the host")

    def __len__(self):
        return len(self.values)

    @property
    def T(self):
        return Array(self.values.T)


def unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was given to the device")
    if isinstance(value, list | tuple):
        return type(value)(map(unwrapped, value))
    return value.values if isinstance(value, Array) else value


def wrapped(value):
    if isinstance(value, tuple):
        return tuple(map(wrapped, value))
    return Array(value) if isinstance(value, np.ndarray) else value


def on_device(function):
    return lambda *arguments, **options: wrapped(function(*unwrapped(arguments), **options))


class Compiler:
    """Each thread runs to its end before the next starts, so one that reads another's column gets a wrong result."""

    THREADS = 5

    def jit(self, function=None, device=False):
        from algorithms.compute.cuda import LAUNCH

        def launch(*arguments):
            for thread in range(self.THREADS):
                self.thread = thread
                function(*arguments)

        return (lambda function: function) if device else {LAUNCH: launch}

    def grid(self, axes):
        return self.thread

    def gridsize(self, axes):
        return self.THREADS

    def as_cuda_array(self, array, sync):
        return array.values


def install():
    for name in METHODS.split():
        setattr(Array, name, on_device(getattr(np.ndarray, name)))
    for name in OPERATORS.split():
        setattr(Array, f"__{name}__", on_device(getattr(operator, name)))
    sys.modules["cupy"] = SimpleNamespace(
        **{name: on_device(getattr(np, name)) for name in FUNCTIONS.split()},
        ndarray=Array,
        asarray=lambda host: Array(host.copy(order="K")),
        asnumpy=lambda array: array.values.copy(),
        cuda=SimpleNamespace(runtime=SimpleNamespace(deviceSynchronize=lambda: None)),
    )
    sys.modules["numba_cuda_mlir"] = SimpleNamespace(cuda=Compiler())


if __name__ == "__main__":
    from pipeline.cli import main

    install()
    try:
        main()
    finally:
        assert not {"ray", "onnxruntime", "onnx"} & sys.modules.keys()
        for module in list(sys.modules.values()):
            print(getattr(module, "__file__", ""))
