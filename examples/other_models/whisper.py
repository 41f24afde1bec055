"""Quantize Whisper's encoder and decoder in one job, from eight or more recordings. Needs transformers.

Each mono, 16-bit, 16 kHz .wav file of English has its transcript beside it, in a .txt file of the same name.

optimum-cli export onnx -m openai/whisper-tiny whisper
python whisper.py whisper whisper-int8 recordings/
"""

import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import WhisperProcessor

from pipeline import Job, quantize


def feeds(processor: WhisperProcessor, folder: Path) -> Iterator[dict[str, object]]:
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    for path in sorted(folder.glob("*.wav")):
        with wave.open(str(path)) as recording:
            sound = np.frombuffer(recording.readframes(recording.getnframes()), np.int16) / 2**15
            heard = processor.feature_extractor(sound, sampling_rate=recording.getframerate())
        said = processor.tokenizer(" " + path.with_suffix(".txt").read_text().strip())
        yield {"input_features": heard["input_features"], "input_ids": said["input_ids"][:-1]}


model, output, recordings = sys.argv[1:]
data = feeds(WhisperProcessor.from_pretrained(model), Path(recordings))
gate = quantize(Job(model, output, data, method="smoothquant")).validation
print(
    f"{gate.outputs.snr_db:.1f} dB; the decoder makes the float model's choice at {gate.top1_agreement:.1%} of tokens"
)
