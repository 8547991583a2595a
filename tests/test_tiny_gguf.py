"""The tiny GGUF file is the same model in llama.cpp as in transformers, which other tests rely on."""

import pytest
import tiny_gguf
import torch
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("tied", "add_bos", "quantized"), [(False, False, False), (True, True, False), (True, False, True)]
)
def test_the_file_tokenizes_and_predicts_as_the_model(tmp_path, tied, add_bos, quantized):
    model = tiny_gguf.model(tie_word_embeddings=tied)
    engine = tiny_gguf.load(tiny_gguf.write(tmp_path / "tiny.gguf", model, add_bos=add_bos, quantized=quantized))
    text = "is the user's café<|im_end|>\n42"
    ids = tiny_gguf.tokenizer(add_bos).encode(text)
    assert engine.tokenize(text.encode(), special=True) == ids
    engine.eval(ids)
    expected = model(torch.tensor([ids])).logits[0].detach()
    assert_close(torch.tensor(engine.scores[: len(ids)]), expected, atol=0.4 if quantized else 1e-3, rtol=0)
