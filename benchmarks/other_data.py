"""Write calibration.parquet and evaluation.parquet beside an exported model, from real text, pictures or speech.

The two never share a source: other text, other photographs, other recordings. Needs pyarrow, onnxruntime,
transformers, scikit-image and scikit-learn.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import skimage
import sklearn
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoTokenizer, WhisperFeatureExtractor

Rows = Iterator[dict[str, np.ndarray]]
COUNTS = {"bert": (512, 512), "resnet": (512, 256), "vit": (512, 128), "whisper": (32, 16)}
PHOTOGRAPHS = (
    ("astronaut.png", "chelsea.png", "motorcycle_left.png", "china.jpg", "coins.png", "clock_motion.png", "brick.png"),
    ("coffee.png", "rocket.jpg", "camera.png", "flower.jpg"),
)
COLOURS = {"resnet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), "vit": ([0.5] * 3, [0.5] * 3)}  # mean, deviation
PASSAGE_TOKENS = 64
SIDE, RATE, CLIP_SECONDS, LONGEST_TRANSCRIPT = 224, 16_000, 10, 64


def passages(model: Path, text: Path) -> Rows:
    """All of one length, since onnxruntime's histograms need that."""
    tokenizer, inner = AutoTokenizer.from_pretrained(model), PASSAGE_TOKENS - 2
    for article in pq.read_table(text)["text"].to_pylist():
        words = tokenizer(article, add_special_tokens=False, verbose=False)["input_ids"]
        for start in range(0, len(words) - inner + 1, inner):
            ids = np.array([tokenizer.cls_token_id, *words[start : start + inner], tokenizer.sep_token_id])
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def crops(names: Sequence[str], mean: Sequence[float], deviation: Sequence[float]) -> Rows:
    homes = Path(skimage.__file__).parent / "data", Path(sklearn.__file__).parent / "datasets/images"
    pictures = [Image.open(path).convert("RGB") for name in names for home in homes for path in home.glob(name)]
    rng = np.random.default_rng(0)
    while True:
        for picture in pictures:
            side = int(min(picture.size) * rng.uniform(0.4, 1))
            left, top = (int(rng.integers(size - side + 1)) for size in picture.size)
            pixels = np.asarray(picture.resize((SIDE, SIDE), box=(left, top, left + side, top + side))) / 255
            pixels = pixels[:, :: rng.choice([1, -1])]
            yield {"pixel_values": ((pixels - mean) / deviation).transpose(2, 0, 1).astype(np.float32)}


def clips(model: Path, recordings: Sequence[Path]) -> Rows:
    """Recordings joined into clips, each with the float model's own transcript for the decoder to read."""
    extractor, config = WhisperFeatureExtractor.from_pretrained(model), (model / "generation_config.json").read_text()
    tokens = json.loads(config)
    prompt = [tokens["decoder_start_token_id"], tokens["lang_to_id"]["<|en|>"], tokens["task_to_id"]["transcribe"]]
    encoder, decoder = (onnxruntime.InferenceSession(model / f"{part}_model.onnx") for part in ("encoder", "decoder"))
    sound = np.zeros(0)
    for rate, samples in map(wavfile.read, recordings):
        sound = np.append(sound, resample_poly(samples / 2**15, RATE, rate))
        if len(sound) < CLIP_SECONDS * RATE:
            continue
        features, sound = extractor(sound, sampling_rate=RATE, return_tensors="np")["input_features"], np.zeros(0)
        (states,), ids = encoder.run(None, {"input_features": features}), [*prompt, tokens["no_timestamps_token_id"]]
        while len(ids) < LONGEST_TRANSCRIPT and ids[-1] != tokens["eos_token_id"]:
            (logits,) = decoder.run(["logits"], {"input_ids": np.array([ids]), "encoder_hidden_states": states})
            ids.append(int(logits[0, -1].argmax()))
        yield {"input_features": features[0], "input_ids": np.array(ids[:-1]), "encoder_hidden_states": states[0]}


def write(path: Path, rows: Sequence[dict[str, np.ndarray]]) -> None:
    def column(arrays: list[np.ndarray]) -> pa.Array:
        return (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(arrays, order="C"))
            if arrays[0].ndim > 1
            else pa.array(arrays)
        )

    table = pa.table({name: column([row[name] for row in rows]) for name in rows[0]})
    pq.write_table(table, path, row_group_size=32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=COUNTS)
    parser.add_argument("model", type=Path, help="the folder that optimum-cli exported")
    parser.add_argument("--text", type=Path, help="holds calibration.parquet and evaluation.parquet, with text columns")
    parser.add_argument("--speech", type=Path, help="holds mono 16-bit .wav files of English, at any depth")
    options = parser.parse_args()
    for half, name in enumerate(("calibration.parquet", "evaluation.parquet")):
        if options.work == "bert":
            rows = passages(options.model, options.text / name)
        elif options.work == "whisper":
            spoken = (path for path in sorted(options.speech.rglob("*.wav")) if path.parent.name != "silence")
            rows = clips(options.model, [path for path in spoken if path.stat().st_size > 40_000][half::2])
        else:
            rows = crops(PHOTOGRAPHS[half], *COLOURS[options.work])
        write(options.model / name, list(islice(rows, COUNTS[options.work][half])))


if __name__ == "__main__":
    main()
