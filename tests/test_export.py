import pytest

from tests import graphs
from tests.helpers import SHORT, logits, relative_error, run


@pytest.fixture
def checkpoint(tmp_path):
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    shapes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=graphs.VOCABULARY, max_position_embeddings=256, **shapes)
    llama = transformers.LlamaForCausalLM(config)
    llama.save_pretrained(tmp_path / "checkpoint")
    words = Tokenizer(models.WordLevel({str(index): index for index in range(graphs.VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "checkpoint")
    with torch.no_grad():
        return tmp_path / "checkpoint", llama(torch.arange(3, 30)[None]).logits[0].numpy()


def test_a_safetensors_checkpoint_is_converted_once_and_quantized(checkpoint, data, out, monkeypatch):
    folder, expected = checkpoint
    report = run(folder, out, data, bits=8, **SHORT)
    assert relative_error(logits(out, range(3, 30)), expected) < 0.03
    assert {"genai_config.json", "tokenizer.json"} <= report.files.keys()
    monkeypatch.delattr("subprocess.run")
    assert run(folder, out, data, bits=8, **SHORT) == report
