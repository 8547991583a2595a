"""One temperature of an LHTS model as a whole stock model.

LoRA is merged at the scale 1 - T. The myopic skip and the lookahead term go into an untied output layer. The prefix
becomes a new token, which the model must never emit. A row of zeros would not ensure that, so its logit is made about
-10,000, in one of three ways:

- An output layer with a bias (Phi) holds it there.
- A final LayerNorm (GPT-2, GPT-NeoX, BLOOM, most of OPT) moves its gain and shift into the output layer, and its new
  shift of 1 carries a bias.
- RMSNorm (Llama, Mistral, Qwen3) has no constant, so the residual stream gains a coordinate that is always positive.
"""

import copy
import math

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..hub.export_limits import final_layer_norm, folding_obstacle
from ..lm.load_base import base_weights
from ..lm.model_adapter import ScaledLoraLinear
from ..lm.model_network import Network
from ..lm.model_policy import Policy
from ..lm.model_probes import check_separable
from ..model import LHTSForCausalLM
from .lookahead import affine_map, name_of

_NEVER = -1e4  # the prefix token's logit
_TOLERANCE = 0.01  # of a log-probability, in float32


def _refuse(reason: str) -> ValueError:
    remedy = "If it was trained with LoRA, use --target adapter or gguf-adapter. Else export it without a temperature."
    return ValueError(f"Cannot fold a temperature into this model: {reason}. {remedy}")


def _merged_weights(network: Network, strength: float) -> dict[str, Tensor]:
    weights = base_weights(network)
    for name, module in network.named_modules():
        if isinstance(module, ScaledLoraLinear):
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + strength * module.get_delta_weight("default")
    return weights


def _output_map(policy: Policy, temperature: float) -> tuple[Tensor, Tensor]:
    """The matrix and the bias that take the last hidden state to q_T's logits, centred over the vocabulary."""
    layer = policy.network.get_output_embeddings()
    weight = layer.weight - layer.weight.mean(0)
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias - layer.bias.mean()
    if policy.lookahead is not None:
        matrix, constant = affine_map(policy.lookahead, temperature)
        bias = bias + weight @ constant
        weight = weight @ matrix
    scale = policy.logit_scale(torch.tensor(temperature, dtype=torch.float64))
    return scale * weight, scale * bias


def _quantizable_size(width: int, heads: int) -> int:
    """The width of a widened model for llama.cpp: the heads divide it, and the new coordinate begins a new block.

    Quantizing rounds weights in blocks, and the new coordinate's large values would spoil their neighbours.
    """
    block = 256 if width % 256 == 0 and math.lcm(heads, 256) <= width / 2 else 32
    step = math.lcm(heads, block)
    wider = (width // step + 1) * step
    return wider + step if width % 256 and wider % 256 == 0 else wider  # or llama.cpp would take blocks of 256


def _wider_size(width: int, heads: int) -> int:
    """The width of a widened model: the next multiple of the heads, and of 32 or 8 if that adds at most an eighth."""
    sizes = [(width // step + 1) * step for step in (math.lcm(heads, factor) for factor in (32, 8, 1))]
    return next((size for size in sizes if size <= 1.125 * width), sizes[-1])


def _widen(config: PreTrainedConfig, weights: dict[str, Tensor], embeddings: str, head: str, quantizable: bool) -> None:
    """Give the residual stream a coordinate that is always positive, and let only the prefix token's row read it.

    Its square takes over half of RMSNorm's epsilon, so that every other coordinate keeps its value.
    """
    width = config.hidden_size
    epsilon = config.rms_norm_eps
    config.head_dim = getattr(config, "head_dim", None) or width // config.num_attention_heads
    config.hidden_size = wider = (_quantizable_size if quantizable else _wider_size)(width, config.num_attention_heads)
    config.rms_norm_eps = epsilon * width / (2 * wider)
    with torch.device("meta"):
        shapes = {name: value.shape for name, value in AutoModelForCausalLM.from_config(config).state_dict().items()}
    for name, old in weights.items():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            continue
        weights[name] = old.new_zeros(shapes[name])
        scale = math.sqrt(width / wider) if name.endswith("norm.weight") else 1
        weights[name][tuple(map(slice, old.shape))] = scale * old
    weights[embeddings][:, width] = math.sqrt(epsilon * width / 2)
    weights["model.norm.weight"][width] = 1e3
    weights[head][-1, width] = 3 * _NEVER  # both fit in float16


@torch.no_grad()
def fold(
    model: LHTSForCausalLM, temperature: float, first_token: int | None = None, quantizable: bool = False
) -> Network:
    """A stock model with one more token, the last. After that token it predicts what q_T does after its prefix.

    Args:
        first_token: the token that the prefix sits on, for a model with no start token.
        quantizable: if the model must be widened, choose a width that llama.cpp's blocks divide.
    """
    policy = model.policy()
    source = policy.network
    start = first_token if model.config.start_token_id is None else model.config.start_token_id
    if start is None:
        raise _refuse("it has no start token, and no chat template says which token its prefix sits on")
    if obstacle := folding_obstacle(source):
        raise _refuse(obstacle)
    config = copy.deepcopy(source.config)
    check_separable(source)
    weights = _merged_weights(source, 1 - temperature)
    weight, bias = _output_map(policy, temperature)
    inputs, head = (name_of(source, part) for part in (source.get_input_embeddings(), source.get_output_embeddings()))
    embeddings = weights[f"{inputs}.weight"]
    prefix = embeddings[start] + (1 - temperature) * model.temperature_prefix.vector
    weights[f"{inputs}.weight"] = torch.cat([embeddings, prefix[None]])
    config.update({"vocab_size": len(embeddings) + 1, "bos_token_id": len(embeddings)})
    config.update({"tie_word_embeddings": False, "use_cache": True, "name_or_path": ""})

    weight = nn.functional.pad(weight, (0, 0, 0, 1))
    bias = nn.functional.pad(bias, (0, 1), value=_NEVER)
    if source.get_output_embeddings().bias is not None:
        weights |= {f"{head}.weight": weight, f"{head}.bias": bias}
    elif norm := final_layer_norm(source):
        # A normalised state sums to 0. With 1 added to each entry, its mean is 1, which can carry a bias.
        gain = weights[f"{norm}.weight"]
        shift = weights[f"{norm}.bias"]
        bias = bias + weight @ shift
        weight = weight * gain
        weights[f"{head}.weight"] = weight - weight.mean(1, keepdim=True) + bias[:, None] / len(gain)
        weights |= {f"{norm}.weight": torch.ones_like(gain), f"{norm}.bias": torch.ones_like(shift)}
    elif bias[:-1].any():
        raise _refuse("its lookahead term has a constant, and the architecture has no bias to hold it")
    else:
        weights[f"{head}.weight"] = weight
        _widen(config, weights, f"{inputs}.weight", f"{head}.weight", quantizable)

    stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stock.load_state_dict(weights)
    stock.generation_config = copy.deepcopy(model.generation_config)
    vars(stock.generation_config).pop("long_horizon_temperature", None)
    stock.generation_config.bos_token_id = config.bos_token_id
    _check_agreement(model, stock, temperature, start)
    return stock


def _check_agreement(model: LHTSForCausalLM, stock: Network, temperature: float, start: int) -> None:
    prefix = stock.config.get_text_config().bos_token_id
    length = min(16, model.config.context_length or 16)
    ids = torch.randint(prefix, (4, length), generator=torch.Generator().manual_seed(0))
    ids[:, 0] = ids[0, -2] = start
    output = model.policy().predict(ids, torch.arange(length).expand_as(ids), torch.full((4,), temperature), 0)
    expected = output["logits"].log_softmax(-1)
    ids[:, 0] = prefix
    found = stock(ids).logits.log_softmax(-1)
    error = ((found[..., :-1] - expected).abs() / (1 + expected.abs() / 10)).max()  # rounding grows with the value
    if not (error <= _TOLERANCE and found[..., -1].max() < -100):
        raise _refuse(f"a folded {stock.config.model_type} differs from it, by {error:.2g} in a log-probability")
