"""With `scaled_adapter=False` and no myopic skip, T enters through the prefix alone, however the model is run."""

import pytest
import tiny
import torch
from torch.testing import assert_close

from lhts_hf import LLM, LHTSForCausalLM, SamplingParams
from lhts_hf.cli.main import main
from lhts_hf.model.adapter import ScaledLoraLinear
from lhts_hf.release.folding import fold
from lhts_hf.release.lora_updates import lora_updates
from lhts_hf.training.model_setup import prepare_model

IDS = [tiny.START, 5, 6, 7]


@pytest.fixture
def model():
    model = tiny.wrapped(myopic_skip=False)
    prepare_model(model, None, tiny.lora(), 0, scaled_adapter=False)
    return tiny.perturb(model)


def changes(model):
    layers = model.language_model.named_modules()
    return {name: layer.get_delta_weight("default") for name, layer in layers if isinstance(layer, ScaledLoraLinear)}


@torch.no_grad()
def plain_logits(model, temperature):
    """A stock model that holds the whole adapter, with the prefix added to its first embedding."""
    stock = tiny.base()
    for name, change in changes(model).items():
        stock.get_submodule(name).weight += change
    embeddings = stock.get_input_embeddings()(torch.tensor([IDS]))
    embeddings[0, 0] += (1 - temperature) * model.temperature_prefix.vector
    return stock(inputs_embeds=embeddings).logits[0]


@pytest.mark.parametrize("temperature", [0.9, 1.0, 1.1])
def test_the_model_and_its_exports_follow_the_plain_formula(model, temperature):
    expected = plain_logits(model, temperature)
    assert_close(tiny.logits(model, IDS, temperature), expected, atol=1e-4, rtol=1e-4)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(torch.tensor([IDS]), long_horizon_temperature=temperature, **options)
    assert_close(generated.logits[0][0], expected[-1], atol=1e-4, rtol=1e-4)
    stock = fold(model, temperature)
    folded = stock(torch.tensor([[stock.config.bos_token_id, *IDS[1:]]])).logits[0, :, :-1]
    assert_close(folded.softmax(-1), expected.softmax(-1), atol=1e-3, rtol=0)
    updates = lora_updates(model.language_model, temperature)
    assert_close({name: (update.up @ update.down).T for name, update in updates.items()}, changes(model))


@pytest.mark.parametrize("particles", [None, 2])
def test_replies_are_scored_by_the_base_model_although_q_at_one_is_not_p(model, particles):
    params = SamplingParams(long_horizon_temperature=0.9, num_particles=particles, max_new_tokens=4, seed=0)
    (reply,) = LLM(model, tokenizer=tiny.tokenizer()).generate([{"input_ids": IDS}], params)
    log_p = tiny.base()(torch.tensor([IDS + reply.tokens])).logits[0, len(IDS) - 1 : -1].log_softmax(-1)
    assert reply.log_p == pytest.approx(log_p[range(len(reply.tokens)), reply.tokens].sum().item(), abs=1e-3)


def test_the_command_trains_resumes_and_reloads_it(tmp_path, base_folder):
    flags = f"--model {base_folder} --myopic_skip false --scaled_adapter false --estimator paper --elbo_steps 0"
    flags += " --length_policy exact --max_new_tokens 4 --max_steps 2 --save_steps 1 --batch_size 4"
    main(f"train {flags} --output_dir {tmp_path}/whole".split())
    main(
        f"train {flags} --output_dir {tmp_path}/resumed --resume_from_checkpoint {tmp_path}/whole/checkpoint-1".split()
    )
    whole, resumed = (LHTSForCausalLM.from_pretrained(tmp_path / name) for name in ("whole", "resumed"))
    assert_close(tiny.logits(resumed), tiny.logits(whole), atol=0, rtol=0)
    assert not torch.allclose(
        tiny.logits(whole, temperature=1), tiny.base()(torch.tensor([[5, 6, 7]])).logits[0], atol=1e-3
    )
    assert whole.temperature_prefix.vector.abs().max() > 0.03  # It has had its own learning rate.
    assert "| Reads T through | The temperature prefix alone |" in (tmp_path / "whole/README.md").read_text("utf-8")


def test_a_scaled_adapter_cannot_become_an_unscaled_one(tmp_path):
    with pytest.raises(ValueError, match="already scaled"):
        tiny.trainer(tmp_path, tiny.learned(), scaled_adapter=False)
