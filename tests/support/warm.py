"""Importing this loads the compiled kernels, so that forks need not."""

import gc

import numpy as np

from algorithms.grids.grid import Grid
from algorithms.methods import rtn
from pipeline.workers import speed

rtn.quantize(np.ones((32, 8), np.float32), Grid(4, 32, False, np.dtype(np.float32)))
speed.core_gflops()
gc.freeze()  # or each fork's collector would copy every page
