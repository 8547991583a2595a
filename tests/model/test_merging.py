from contextlib import nullcontext

import pytest
import tiny
import torch
from peft.helpers import rescale_adapter_scale
from torch.testing import assert_close

from lhts_hf.model.adapter import ScaledLoraLinear
from lhts_hf.model.conditioning import add_change
from lhts_hf.model.frozen_linear import FrozenLinear, linear_plus
from lhts_hf.model.merging import merged_weights

OPTIONS = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_merged_weights_follow_the_temperature_and_every_edit_and_change_nothing(family):
    model = tiny.learned(family)
    before = {name: value.clone() for name, value in model.state_dict().items()}

    def check(temperature):
        output = model.generate(torch.tensor([[5, 6, 7]]), long_horizon_temperature=temperature, **OPTIONS)
        assert_close(output.logits[0][0], tiny.logits(model, temperature=temperature)[-1], atol=1e-3, rtol=1e-4)

    for temperature in (0.5, 0.8, 1.0, 0.5):
        check(temperature)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    half = torch.tensor([0.5, 0.5])
    weights = merged_weights(model.language_model, half)
    assert weights
    assert merged_weights(model.language_model, half) is weights
    assert merged_weights(model.language_model, torch.tensor([0.5, 0.6])) is None
    tiny.perturb(model)
    check(0.5)
    model.load_state_dict({name: 0.9 * value for name, value in before.items()})
    check(0.5)
    with rescale_adapter_scale(model, 0.2):
        check(0.5)
    check(0.5)
    layer = next(module for module in model.modules() if isinstance(module, ScaledLoraLinear))
    for edit in (
        lambda: layer.scale_layer(3),
        lambda: layer.enable_adapters(False),
        lambda: layer.enable_adapters(True),
        lambda: layer.lora_B["default"].weight.data.mul_(2),
        lambda: layer.weight.data.neg_(),
        lambda: layer.weight.data.copy_(layer.weight.flip(1)),
    ):
        edit()
        check(0.5)


def test_the_smallest_write_to_a_base_weight_is_noticed():
    network = tiny.learned("llama").language_model
    half = torch.tensor([0.5])
    weights = merged_weights(network, half)
    next(iter(weights)).weight.data.view(torch.int16)[3, 4] += 1
    assert merged_weights(network, half) is not weights


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_in_half_precision_a_merged_layer_keeps_an_update_below_the_rounding_step(dtype, family):
    network = tiny.learned(family, hidden_size=64).language_model
    for name, weight in network.named_parameters():
        if "lora_" not in name:
            weight.data = weight.data.to(dtype)
    layer = next(module for module in network.modules() if isinstance(module, ScaledLoraLinear))
    size = torch.finfo(dtype).eps / 8 * layer.weight.float().norm()
    layer.lora_B["default"].weight.mul_(size / (0.1 * layer.get_delta_weight("default")).norm())
    weight, update = (
        part if layer.fan_in_fan_out else part.T for part in (layer.weight, 0.1 * layer.get_delta_weight("default"))
    )
    x = torch.randn(4096, 64).to(dtype)
    wanted = x.float() @ update

    def kept(output):
        return float(((output.float() - x.float() @ weight.float()) * wanted).sum() / wanted.square().sum())

    assert kept(x @ (weight + update).to(dtype)) < 0.7
    assert kept(merged_weights(network, torch.tensor([0.9]))[layer](x, None)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_change_below_the_rounding_step_is_kept_on_average(dtype):
    values = torch.randn(64, 512).to(dtype)
    change = (torch.finfo(dtype).eps / 16 * torch.randn(64, 512)).requires_grad_()

    def kept(total):
        return float(((total.float() - values.float()) * change).sum().detach() / change.detach().square().sum())

    assert kept(values + change.to(dtype)) < 0.6
    assert kept(add_change(values, change)) == pytest.approx(1, abs=0.05)
    add_change(values, change).sum().backward()
    assert (change.grad == 1).all()
    special = torch.tensor([0.0, -0.0, 1.0, -2.0, torch.inf, -torch.inf, torch.nan] * 9).to(dtype)
    for exact in (values, special):
        assert_close(add_change(exact, torch.zeros(exact.shape)), exact, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("context", [nullcontext, FrozenLinear])
@torch.no_grad()
def test_under_autocast_a_product_keeps_a_change_below_the_rounding_step(context):
    generator = torch.Generator().manual_seed(0)
    x, weight, change = (torch.randn(256, 256, generator=generator) for _ in range(3))
    x, weight, change = x.bfloat16()[:, None], weight / 16, (change / 2048).bfloat16()[:, None]
    with torch.autocast("cpu"), context():
        plain, changed = (linear_plus(x, weight, own).float() for own in (0 * change, change))
        assert_close(plain, torch.nn.functional.linear(x, weight, None).float(), atol=0, rtol=0)
    assert float(((changed - plain) * change).sum() / change.float().square().sum()) == pytest.approx(1, abs=0.1)


def test_bf16_keeps_the_effect_of_a_small_adapter():
    model = tiny.learned("llama", size=0.02, hidden_size=64, initializer_range=0.1, start_token_id=None)
    model.lookahead = None
    model.temperature_prefix.vector.data.zero_()
    frozen = [weight for name, weight in model.language_model.named_parameters() if "lora_" not in name]
    ids = torch.randint(64, (64, 16))

    @torch.no_grad()
    def effect(dtype):
        for weight in frozen:
            weight.data = weight.data.bfloat16().to(dtype)
        return 0.9 * model(ids, long_horizon_temperature=0.9).logits - model(ids).logits

    wanted = effect(torch.float32)
    assert (effect(torch.bfloat16) * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.05)
