"""Quantize ResNet-50 from a folder of eight or more pictures, for one fixed input shape. Needs Pillow.

optimum-cli export onnx -m microsoft/resnet-50 resnet
python resnet50.py resnet resnet-int8 pictures/
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline import Job, quantize

MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def feeds(folder: Path) -> Iterator[dict[str, np.ndarray]]:
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) / 255
            yield {"pixel_values": ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)}


model, output, pictures = sys.argv[1:]
gate = quantize(Job(model, output, feeds(Path(pictures)), method="static", dim="pixel_values=1x3x224x224")).validation
print(f"{gate.outputs.snr_db:.1f} dB, top-1 agreement {gate.top1_agreement:.1%}, on {gate.outputs.samples} pictures")
