"""Seeded activations and weights of one site."""

import numpy as np

from algorithms.statistics.hessian import Hessian

FP32 = np.dtype(np.float32)


def problem(seed, k, n, tokens=600):
    random = np.random.default_rng(seed)
    X = random.normal(size=(tokens, 12)) @ random.normal(size=(12, k)) + random.normal(size=(tokens, k))
    X *= np.exp(random.normal(size=k))
    hessian = Hessian(k)
    hessian.add(X.astype(np.float32))
    return X, hessian, random.normal(size=(k, n)).astype(np.float32)
