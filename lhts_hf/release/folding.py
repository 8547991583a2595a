"""Fold one temperature of an LHTS model into a whole stock model.

LoRA is merged at the scale 1 - T. The factor 1/T and the lookahead term go into an untied output layer. GPT-2's first
position embedding holds the prefix. A model that has no such table, and whose prompts begin with any token, loses it.

Otherwise the prefix becomes a new token, which the model should never emit. The generation config suppresses it, and
the weights make it unlikely for engines that do not read that config:

- An output layer with a bias (Phi) gives it a logit of -10,000.
- So does a final LayerNorm (GPT-2, GPT-NeoX, BLOOM, most of OPT). Its gain and shift move into the output layer, and
  its new shift of 1 carries a bias.
- A model with neither (Llama, Mistral, Qwen) gives it the mean of all logits. By Jensen's inequality its probability
  is then below one over the vocabulary's size, and it is far lower wherever the model prefers some tokens.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ..backends.torch.probes import check_separable
from ..hf.export_limits import final_norm, folding_obstacle, position_table
from ..hf.modeling import LHTSForCausalLM
from ..model.adapter import ScaledLoraLinear
from ..model.conditioning import TemperaturePrefix
from ..model.frozen_updates import frozen_updates, round_without_bias, updated_weight
from ..model.loading import base_weights
from ..model.network import Network
from ..model.policy import Policy
from .lookahead import affine_map, name_of

_NEVER = -1e4  # the prefix token's logit
_TOLERANCE = 0.01  # how far a folded model's log-probability may be from the trained model's, in float32


def _refuse(reason: str) -> ValueError:
    remedy = "If it was trained with LoRA, use --target adapter or gguf-adapter. Else try --target ollama."
    return ValueError(f"Cannot fold a temperature into this model: {reason}. {remedy}")


def _merged_weights(network: Network, strength: float) -> dict[str, Tensor]:
    weights = base_weights(network)
    for name in frozen_updates(network):
        layer = network.get_submodule(name)
        weights[f"{name}.weight"] = updated_weight(layer.base_layer if isinstance(layer, ScaledLoraLinear) else layer)
    for name, module in network.named_modules():
        if isinstance(module, ScaledLoraLinear):
            share = module.factor(strength) / module.scaling["default"]  # peft's product has that scaling already.
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + share * module.get_delta_weight("default")
    return weights


def _output_map(policy: Policy, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the matrix and the bias that take the last hidden state to q_T's logits, centred over the vocabulary."""
    layer = policy.network.get_output_embeddings()
    weight = layer.weight - layer.weight.mean(0)
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias - layer.bias.mean()
    if policy.lookahead is not None:
        matrix, constant = affine_map(policy.lookahead, temperature)
        bias = bias + weight @ constant
        weight = weight @ matrix
    scale = policy.logit_scale(torch.tensor(temperature, dtype=torch.float64))
    return scale * weight, scale * bias


def _final_layer_norm(network: Network) -> str | None:
    """Return the name of the final norm if it is a LayerNorm with a shift."""
    name = final_norm(network)
    norm = network.get_submodule(name) if name else None
    return name if isinstance(norm, nn.LayerNorm) and norm.bias is not None else None


@torch.no_grad()
def fold(model: LHTSForCausalLM, temperature: float, first_token: int | None = None) -> Network:
    """Return a stock model that predicts what q_T does. Any prefix token has the last id, and must begin each prompt.

    Args:
        first_token: For a model with no start token, this is the token that begins every prompt, if there is one.
    """
    policy = model.policy()
    source = policy.network
    start = first_token if model.config.start_token_id is None else model.config.start_token_id
    if obstacle := folding_obstacle(source):
        raise _refuse(obstacle)
    config = copy.deepcopy(source.config)
    config.update({"tie_word_embeddings": False, "use_cache": True, "name_or_path": ""})
    check_separable(source)
    weights = _merged_weights(source, 1 - temperature)
    weight, bias = _output_map(policy, temperature)
    inputs, head = (name_of(source, part) for part in (source.get_input_embeddings(), source.get_output_embeddings()))
    offset = (1 - temperature) * model.temperature_prefix.vector
    if start is not None:
        embeddings = weights[f"{inputs}.weight"]
        offset = offset / getattr(source.get_input_embeddings(), "embed_scale", 1)  # Gemma scales its embeddings
        weights[f"{inputs}.weight"] = torch.cat([embeddings, (embeddings[start] + offset)[None]])
        config.update({"vocab_size": len(embeddings) + 1, "bos_token_id": len(embeddings)})
        weight = nn.functional.pad(weight, (0, 0, 0, 1))
        bias = nn.functional.pad(bias, (0, 1), value=_NEVER)
    elif (table := position_table(source)) is not None:
        weights[f"{name_of(source, table)}.weight"] = torch.cat([table.weight[:1] + offset, table.weight[1:]])
    else:
        policy = replace(policy, prefix=TemperaturePrefix(len(offset)))

    if source.get_output_embeddings().bias is not None:
        weights |= {f"{head}.weight": weight, f"{head}.bias": bias}
    elif not bias.any():
        weights[f"{head}.weight"] = weight
    elif norm := _final_layer_norm(source):
        # A normalised state sums to 0. With 1 added to each entry, its mean is 1, which can carry a bias.
        gain = weights[f"{norm}.weight"]
        shift = weights[f"{norm}.bias"]
        bias = bias + weight @ shift
        weight = weight * gain
        weights[f"{head}.weight"] = weight - weight.mean(1, keepdim=True) + bias[:, None] / len(gain)
        weights |= {f"{norm}.weight": torch.ones_like(gain), f"{norm}.bias": torch.ones_like(shift)}
    elif start is None or bias[:-1].any():
        raise _refuse("its lookahead term has a constant, and the architecture has no bias to hold it")
    else:
        weights[f"{head}.weight"] = weight

    stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stock.load_state_dict(weights)
    stock.generation_config = copy.deepcopy(model.generation_config)
    vars(stock.generation_config).pop("long_horizon_temperature", None)
    if start is not None:
        settings = stock.generation_config
        settings.bos_token_id = config.bos_token_id
        settings.suppress_tokens = [*(settings.suppress_tokens or []), config.bos_token_id]
    _check_agreement(policy, stock, temperature, start, min(16, model.config.context_length or 16))
    return stock


def _check_agreement(policy: Policy, stock: Network, temperature: float, start: int | None, length: int) -> None:
    size = len(policy.network.get_input_embeddings().weight)
    ids = torch.randint(size, (4, length), generator=torch.Generator().manual_seed(0))
    if start is not None:
        ids[:, 0] = ids[0, -2] = start
    output = policy.predict(ids, torch.arange(length).expand_as(ids), torch.full((4,), temperature), 0)
    expected = output["logits"].log_softmax(-1)
    if start is not None:
        ids[:, 0] = size
    found = stock(ids).logits[..., : expected.shape[-1]].log_softmax(-1)
    error = ((found - expected).abs() / (1 + expected.abs() / 10)).max()  # rounding grows with the value
    if not error <= _TOLERANCE:
        raise _refuse(f"a folded {stock.config.model_type} differs from it, by {error:.2g} in a log-probability")


@torch.no_grad()
def lower_precision(stock: Network, reference: Network, dtype: torch.dtype) -> Network:
    """Round a folded model's weights to `dtype`, in place, so that what was trained is kept on average.

    Where the weights of p are exact in `dtype`, the nearest value is mostly the untrained one, so those are rounded at
    random. Other weights are rounded to the nearest value, which adds less noise.
    """
    if dtype == torch.float32:
        return stock
    generator = torch.Generator().manual_seed(0)
    originals = base_weights(reference)
    for name, weight in stock.named_parameters():
        original = originals.get(name)
        is_rescaled = weight is stock.get_output_embeddings().weight
        if original is not None and not is_rescaled and (original.to(dtype) == original).float().mean() > 0.5:
            weight.copy_(round_without_bias(weight, dtype, generator))
    return nn.Module.to(stock, dtype)
