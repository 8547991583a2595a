"""One temperature of an LHTS adapter as plain LoRA, and that as peft's files."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..lm.model_adapter import ScaledLoraLinear
from ..lm.model_network import Network


class Update(NamedTuple):
    """Adds `up @ down` to a linear layer's weight. Both are float32, on the CPU, with every scale multiplied in."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)

    def plus(self, other: "Update | None") -> "Update":
        if other is None:
            return self
        return Update(torch.cat([self.down, other.down]), torch.cat([self.up, other.up], 1))


Updates = dict[str, Update]  # by the layer's name in the stock model


def lora_updates(network: Network, temperature: float) -> Updates:
    """The network's LoRA weights at the scale 1 - T."""
    updates = {}
    for name, layer in network.named_modules():
        if isinstance(layer, ScaledLoraLinear):
            down, up = (part.get_parameter("default.weight").detach().cpu() for part in (layer.lora_A, layer.lora_B))
            updates[name] = Update(down.float(), (1 - temperature) * layer.scaling["default"] * up.float())
    return updates


def _add_update(update: Update, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    down, up = (factor.to(output.device) for factor in update)
    return output + (inputs[0].to(down) @ down.T @ up.T).to(output.dtype)


@contextmanager
def applied(network: Network, updates: Updates) -> Iterator[None]:
    """Have the stock `network` compute with `updates`, as an engine that loads them does."""
    with ExitStack() as hooks:
        for name, update in updates.items():
            hooks.enter_context(network.get_submodule(name).register_forward_hook(partial(_add_update, update)))
        yield


def stock_copy(network: Network) -> Network:
    """The base model, without LHTS's LoRA layers. It shares its weights with `network`, and so takes no memory."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    stock = copy.deepcopy(network, shared)
    for name, layer in list(stock.named_modules()):
        if isinstance(layer, ScaledLoraLinear):
            stock.set_submodule(name, layer.base_layer)
    vars(stock).pop("peft_config", None)
    return stock.eval()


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
