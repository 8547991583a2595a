"""With a chat template that has no BOS, p is the model as that template prompts it."""

import exact
import pytest
import tiny
import torch
from tokenizers import processors
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from lhts_hf import LHTSForCausalLM
from lhts_hf.cli.main import main
from lhts_hf.inference.prompts import prompts_from_rows, row_tokenizer
from lhts_hf.training.model_setup import prepare_model

CHAT = [{"role": "user", "content": "hi"}]
ASKED = tiny.tokenizer().apply_chat_template(CHAT, add_generation_prompt=True).input_ids


@pytest.fixture
def folder(tmp_path):
    tiny.base("llama").save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_the_start_token_stays_unless_the_template_leaves_it_out(tmp_path, folder):
    assert LHTSForCausalLM.from_base(folder).config.start_token_id is None
    assert LHTSForCausalLM.from_base(AutoModelForCausalLM.from_pretrained(folder)).config.start_token_id is None
    assert LHTSForCausalLM.from_base(folder, start_token_id=0).config.start_token_id == 0
    trainer = tiny.trainer(tmp_path, tiny.base(), parts={"processing_class": tiny.tokenizer()})
    assert trainer.model.config.start_token_id is None
    tokenizer = tiny.tokenizer()
    for template in ("{{ bos_token }}" + tokenizer.chat_template, "{{ raise_exception('no') }}", None):
        tokenizer.chat_template = template
        tiny.base().save_pretrained(tmp_path / str(len(template or "")))
        tokenizer.save_pretrained(tmp_path / str(len(template or "")))
        assert LHTSForCausalLM.from_base(tmp_path / str(len(template or ""))).config.start_token_id == tiny.START


def test_an_untrained_model_is_the_stock_model_on_the_very_same_ids(folder):
    model, base, batch = LHTSForCausalLM.from_base(folder), tiny.base("llama"), tiny.pad([ASKED, [5]])
    assert_close(tiny.logits(model, ASKED, 1), base(torch.tensor([ASKED])).logits[0])
    options = {"max_new_tokens": 5, "eos_token_id": None}
    assert torch.equal(model.generate(**batch, do_sample=False, **options), base.generate(**batch, **options))
    output = model.generate(**batch, num_particles=3, return_dict_in_generate=True, **options)
    for prompt, row, found in zip([ASKED, [5]], output.sequences.tolist(), output.log_probs, strict=True):
        assert_close(found.double(), exact.log_probs(base, prompt, [row[-5:]])[0], atol=2e-3, rtol=0)
    assert model.generate(**options)[0, 0] == tiny.START
    with pytest.raises(ValueError, match="prompt is empty"):
        model.generate(**tiny.pad([[], [5]]))


def test_the_prefix_sits_on_the_first_tokens_embedding(folder):
    model = LHTSForCausalLM.from_base(folder)
    model.temperature_prefix.vector.data.normal_()
    embeddings = model.get_input_embeddings()(torch.tensor([[5, 6, 7]])).detach()
    embeddings[0, 0] += 0.4 * model.temperature_prefix.vector.detach()
    expected = model.language_model(inputs_embeds=embeddings).logits[0] / 0.6
    found = model(**tiny.pad([[5, 6, 7], [1, 2, 3, 4]]), long_horizon_temperature=0.6).logits[0, 1:]
    assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_rows_get_no_token_that_the_model_never_saw_there(folder):
    model, tokenizer = LHTSForCausalLM.from_base(folder), tiny.tokenizer()
    a, b = tokenizer.encode("ab")
    rows = [{"messages": CHAT}, {"prompt": "ab"}, {"prompt": ""}, {"text": "aba"}]
    assert prompts_from_rows(model, tokenizer, rows, None, 2, 4) == [ASKED, [a, b], [tiny.START], [a, b]]

    def made(row):
        return [(piece["input_ids"], piece["labels"]) for piece in row_tokenizer(model, tokenizer, max_length=16)(row)]

    reply = [*CHAT, {"role": "assistant", "content": "a"}]
    assert made({"messages": reply}) == [([*ASKED, a, 0], [-100] * len(ASKED) + [a, 0])]
    assert made({"text": "ab"}) == [([a, b, 0], [-100, b, 0])]
    assert made({"prompt": "", "completion": "a"}) == [([0, a, 0], [-100, a, 0])]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", 0)])
    assert made({"text": "ab"}) == [([0, a, b, 0], [-100, a, b, 0])]  # plain text keeps the tokenizer's own BOS
    assert made({"messages": reply})[0][0] == [*ASKED, a, 0]


@pytest.mark.parametrize("rows", [None, [{"messages": CHAT}], [{"text": "abc"}, {"text": "a"}]])
def test_it_trains_and_comes_back(tmp_path, folder, rows):
    trainer = tiny.trainer(tmp_path / "out", folder, rows, parts={"peft_config": tiny.lora()})
    trainer.train()
    trainer.save_model()
    loaded = LHTSForCausalLM.from_pretrained(tmp_path / "out")
    assert loaded.temperature_prefix.vector.any()
    assert_close(tiny.logits(loaded), tiny.logits(trainer.model.eval()))
    assert_close(tiny.logits(loaded, ASKED, 1), tiny.base("llama")(torch.tensor([ASKED])).logits[0])


def test_an_export_has_its_prefix_in_place_of_the_chats_first_token(tmp_path, folder):
    model = LHTSForCausalLM.from_base(folder)
    prepare_model(model, None, tiny.lora(), 4)
    tiny.perturb(model).save_pretrained(tmp_path / "out")
    paths = ["--model", str(tmp_path / "out"), "--output_dir", str(tmp_path / "stock")]
    main(["export", *paths, "--long_horizon_temperature", "0.6"])
    stock, tokenizer = (kind.from_pretrained(tmp_path / "stock") for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = tokenizer.encode(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False))
    assert ids == [64, *ASKED[1:]]
    found = stock(torch.tensor([ids])).logits[0, :, :-1]
    assert_close(found.softmax(-1), tiny.logits(model, ASKED).softmax(-1), atol=1e-3, rtol=0)
    with pytest.raises(Exception, match="only chats that begin with u"):
        tokenizer.apply_chat_template([{"role": "system", "content": "a"}, *CHAT])
