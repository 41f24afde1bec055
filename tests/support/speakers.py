"""Small models that read text: a tokenizer of bytes, and a model that knows which byte follows which."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import graphs
from tests.support.helpers import ROOT

START, USER, ASSISTANT, VOCABULARY = 256, 257, 258, 288
TEMPLATE = "{% for turn in messages %}{{ '<a>' if turn.role == 'assistant' else '<u>' }}{{ turn.content }}{% endfor %}"


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<u>", "<a>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    return tokenizer


def sample_texts():
    return [json.loads(line)["text"] for line in (ROOT / "examples/sample.jsonl").read_text().splitlines()]


def training_ids():
    return byte_tokenizer().encode("\n".join(sample_texts())).ids


def with_tokenizer(folder, template=TEMPLATE):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def predicting(folder, scores, template=TEMPLATE):
    """A model whose logits after token t are about `scores[t]`."""
    b, width = graphs.Builder(), len(scores)
    first, second = (np.linalg.qr(b.matrix(width, width))[0] for _ in range(2))
    table = (scores - scores.mean(axis=1, keepdims=True)) @ (first @ second).T
    x = b.op("Gather", b.constant(table, "table"), b.input("input_ids", ["batch", "length"], np.int64))
    b.output(b.op("MatMul", b.op("MatMul", x, first), second), "logits", ["batch", "length", width])
    return with_tokenizer(b.save(folder), template)


def bigram_model(folder, template=TEMPLATE):
    ids, counts = np.array(training_ids()), np.full((VOCABULARY, VOCABULARY), 0.1)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    return predicting(folder, np.log(counts), template)
