"""Export a checkpoint in fp32 with onnxruntime-genai's builder, whose own command line fails on Python 3.14.

usage: genai_export.py CHECKPOINT DIR
"""

import os
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from onnxruntime_genai.models import builder

with tempfile.TemporaryDirectory() as cache:
    arguments = (None, sys.argv[1], sys.argv[2], "fp32", "cpu", cache)
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false"]))
