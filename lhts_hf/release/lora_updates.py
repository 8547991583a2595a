"""Turn one temperature of an LHTS adapter into plain LoRA, and merge that or save it as peft's files."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..hf.export_limits import final_norm
from ..model.adapter import ScaledLoraLinear
from ..model.frozen_updates import FrozenUpdate, UpdateHook, Updates, detach_updates, frozen_updates
from ..model.network import Network


def lora_updates(network: Network, temperature: float) -> Updates:
    """Return the network's LoRA weights at one temperature, joined with those of the user's own adapter."""
    updates = frozen_updates(network)
    for name, layer in network.named_modules():
        if isinstance(layer, ScaledLoraLinear):
            down, up = (part.get_parameter("default.weight").detach().cpu() for part in (layer.lora_A, layer.lora_B))
            own = FrozenUpdate(down.float(), layer.factor(1 - temperature) * up.float())
            updates[name] = own.plus(updates.get(name))
    return updates


@contextmanager
def applied(network: Network, updates: Updates) -> Iterator[None]:
    """Have the stock `network` compute with `updates`, as an engine that loads them does."""
    with ExitStack() as hooks:
        for name, update in updates.items():
            hooks.enter_context(network.get_submodule(name).register_forward_hook(UpdateHook(update)))
        yield


def stock_copy(network: Network) -> Network:
    """Return the network without any LoRA layers. It shares its weights with `network`, to save memory."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    stock = copy.deepcopy(network, shared)
    for name, layer in list(stock.named_modules()):
        if isinstance(layer, ScaledLoraLinear):
            stock.set_submodule(name, layer.base_layer)
    detach_updates(stock)
    vars(stock).pop("peft_config", None)
    return stock.eval()


@torch.no_grad()
def merged(stock: Network, updates: Updates, logit_scale: float) -> Network:
    """Return a float32 copy of `stock` whose weights hold the updates, and whose logits are `logit_scale` times larger.

    The scale goes into the final norm, so an output layer that is tied to the embeddings can stay tied.
    """
    copies = {id(weight): nn.Parameter(weight.to("cpu", torch.float32, copy=True)) for weight in stock.parameters()}
    result = nn.Module.to(copy.deepcopy(stock, copies), "cpu")
    for name, update in updates.items():
        layer: Any = result.get_submodule(name)
        change = update.up.cpu() @ update.down.cpu()
        layer.weight = nn.Parameter(layer.weight + (change.T if isinstance(layer, Conv1D) else change))
    head = result.get_output_embeddings()
    if norm := final_norm(result):
        _scale_norm(result.get_submodule(norm), logit_scale)
    else:
        head.weight = nn.Parameter(logit_scale * head.weight)
    if head.bias is not None:
        head.bias.mul_(logit_scale)
    config = result.config.get_text_config()
    if getattr(config, "final_logit_softcapping", None):  # s · c · tanh(x / c) = (s c) · tanh(s x / (s c))
        config.final_logit_softcapping *= logit_scale
    result.config.tie_word_embeddings = config.tie_word_embeddings = head.weight is result.get_input_embeddings().weight
    result.config.update({"use_cache": True, "name_or_path": ""})
    return result


def _scale_norm(norm: nn.Module, scale: float) -> None:
    """Multiply a normalization layer's output by `scale`. Some families, such as Gemma, store its gain minus 1."""
    weight = norm.get_parameter("weight")
    stored = weight.clone()
    weight.zero_()
    offset = float(norm(torch.eye(2, len(weight))).diff(dim=0).any())  # with a gain of 0, the input would not matter
    weight.copy_(scale * (stored + offset) - offset)
    if getattr(norm, "bias", None) is not None:
        norm.get_parameter("bias").mul_(scale)


def save_peft_adapter(folder: Path, updates: Updates, stock: Network, base: str, revision: str | None) -> None:
    """Write peft's two files. Each layer's alpha equals its rank, so that its scale is 1."""
    ranks = {name: len(update.down) for name, update in updates.items()}
    usual = Counter(ranks.values()).most_common(1)[0][0]
    others = {name: rank for name, rank in ranks.items() if rank != usual}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        revision=revision,
        inference_mode=True,
        r=usual,
        lora_alpha=usual,
        rank_pattern=others,
        alpha_pattern=others,
        target_modules=list(updates),
        fan_in_fan_out=any(isinstance(stock.get_submodule(name), Conv1D) for name in updates),
    )
    config.save_pretrained(str(folder))
    tensors = {}
    for name, update in updates.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = update.down.contiguous()
        tensors[f"base_model.model.{name}.lora_B.weight"] = update.up.contiguous()
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})


def load_peft_adapter(folder: Path, stock: Network) -> Network:
    """Add the folder's adapter to `stock`, by peft's own loader."""
    with warnings.catch_warnings():  # peft remarks on an output layer that is tied, or laid out unlike the others
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")
        PeftModel.from_pretrained(stock, folder, torch_device="cpu")
    return stock.eval()
