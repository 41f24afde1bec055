"""Everything ONNX: find weights, cut the graph, run and solve a shard, rewrite, stitch."""

import os

# ONNX Runtime reads this as it is imported, and every process imports this package first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
