"""Loading the reference model p, and making sure that it is the one a checkpoint means."""

import copy
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import cached_file
from transformers.utils.hub import resolve_revision
from transformers.utils.logging import set_tqdm_hook

from .configuration import LHTSConfig
from .model_network import Network

ModelOrName = nn.Module | str | os.PathLike[str]
Origin = dict[str, Any]  # a checkpoint's `name`, `revision` and `subfolder`, and the options for reaching the Hub

REFERENCE_FOLDER = "reference"
COPIED_BASE = "copied_base"  # a key of `config.card`
ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_SETTINGS_FILES = ("*config.json", "tokenizer.json", "*.index.json")
_PATIENCE = 3  # seconds of loading or saving before a progress bar appears

# peft imports bitsandbytes, which then misses a kernel for repacked weights. See `keep_4bit_layout`: none are.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


def access_options(options: Origin) -> Origin:
    """Those of `options` that say how to reach the Hub. They are kept in memory, and never saved."""
    return {key: options[key] for key in ACCESS_OPTIONS if options.get(key) is not None}


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def base_weights(network: nn.Module) -> dict[str, Tensor]:
    """The state dict without any adapter, under the stock model's names."""
    weights = network.state_dict()
    for name, module in network.named_modules():
        if name.endswith(".base_layer"):  # if it is offloaded, transformers cannot find it by its stock name
            with align_module_device(module, "cpu" if has_offloaded_params(module) else None):
                weights |= module.state_dict(prefix=f"{name}.")
    return {key.replace(".base_layer.", "."): value for key, value in weights.items() if not is_adapter_weight(key)}


def checksums(network: nn.Module, with_adapter: bool = False) -> list[str]:
    """Checksums of the base weights, rounded to bf16 and to fp16, so that one matches in any loaded precision.

    They are sums over bit patterns, which do not change when transformers renames, fuses or transposes weights.
    """
    named = network.named_parameters()
    weights = [weight.detach() for name, weight in named if with_adapter or not is_adapter_weight(name)]
    results = []
    for dtype in (torch.bfloat16, torch.float16):
        total = 0
        squares = 0
        for weight in weights:
            # Parts that fit a CPU's cache, or that keep a GPU busy. Each weight waits for its device once.
            parts = weight.flatten().split(1 << 18 if weight.is_cpu else 1 << 26)
            patterns = (part.to(dtype).view(torch.int16).int() for part in parts)
            sums = torch.stack([torch.stack([bits.sum(), bits.square().sum()]) for bits in patterns]).sum(0).tolist()
            total += sums[0]
            squares += sums[1]
        results.append(f"{total % 2**64:016x}{squares % 2**64:016x}")
    return results


def _can_compare(network: nn.Module) -> bool:
    offloaded = any(weight.device.type == "meta" for weight in network.parameters())
    return not (offloaded or getattr(network, "is_quantized", False))


def check_is_base(network: nn.Module, config: LHTSConfig, description: str) -> None:
    expected = config.base_model_checksums
    if expected and _can_compare(network) and not set(checksums(network)) & set(expected):
        raise ValueError(
            f"Wrong base model: the weights of {description} are not those that this checkpoint was trained from. "
            "Pass the original model, or its folder, as `ref_model=`."
        )


def damaged(name: object, cause: object) -> OSError:
    return OSError(f"The model {name} is damaged or incomplete: {cause}. Restore it, or use an earlier one.")


@contextmanager
def explaining_damage(name: str | os.PathLike[str]) -> Iterator[None]:
    """If loading from `name` fails because of a broken file, say so in one line."""
    try:
        yield
    except SafetensorError as error:
        raise damaged(name, error) from error
    except Exception as error:  # the libraries fail in many ways on a file that holds something else
        for path in (path for pattern in _SETTINGS_FILES for path in Path(name).glob(pattern)):
            with suppress(ValueError):
                if isinstance(json.loads(path.read_bytes()), dict):
                    continue
            raise damaged(name, f"{path.name} does not hold a JSON object") from error
        raise


@contextmanager
def bars_if_slow() -> Iterator[None]:
    """Show transformers' bars for loading and saving weights only if that takes long. Downloads keep theirs."""

    def delayed(factory: Any, args: Any, kwargs: Any) -> Any:
        kwargs = {"delay": _PATIENCE, **kwargs}
        return factory(*args, **kwargs) if previous is None else previous(factory, args, kwargs)

    previous = set_tqdm_hook(delayed)
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def keep_4bit_layout(network: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights, and undo it where the model has run already.

    On a processor with AVX512-BF16 it repacks them in the first pass. They then seem to be other weights than the
    stored ones, and pass no gradient to the layers before them.
    """
    layer: Any
    for layer in network.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
            state = layer.weight.quant_state
            if getattr(state, "packing_format_for_cpu", False):
                scales = state.absmax.T.flatten().float()
                layer.state_dict()  # this unpacks the weights, but bitsandbytes 0.50 leaves plain scales transposed
                if not state.nested:
                    state.absmax = scales


def refuse_other_engines(name: str | os.PathLike[str]) -> None:
    given = os.fspath(name).lower()
    if given.startswith(("http://", "https://")) or (given.endswith(".gguf") and os.path.isfile(name)):
        raise ValueError(
            "A GGUF file or a server's URL can only write replies: in `LLM`, `lhts generate`, tasks, `serve` and the "
            "playground. Here, give the model's Hub id or folder."
        )


def load_causal_lm(name: str, **kwargs: Any) -> tuple[Network, str, str | None]:
    """A stock model from safetensors, with the name and revision that find it again."""
    refuse_other_engines(name)
    access = {key: kwargs[key] for key in ("token", "local_files_only", "cache_dir") if key in kwargs}
    revision = resolve_revision(name, kwargs.pop("revision", None), **access)
    if revision is not None:
        kwargs["revision"] = revision
    with explaining_damage(name), bars_if_slow():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, **{"use_safetensors": True, **kwargs, "output_loading_info": True}
        )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(
            f"{name} lacks weights for {sorted(report['missing_keys'])[:3]}, which would be random. "
            "Give a complete causal language model."
        )
    keep_4bit_layout(model)
    if os.path.isdir(name):
        return model, os.path.abspath(os.path.join(name, kwargs.get("subfolder", ""))), None
    return model, name, getattr(revision, "resolved", revision)


def find_tokenizer(*sources: tuple[str | None, str | None], **kwargs: Any) -> PreTrainedTokenizerBase | None:
    """The tokenizer of the first (name, revision) that has one, or None."""
    for name, revision in sources:
        with explaining_damage(name or ""), suppress(OSError):
            if name and cached_file(name, "tokenizer_config.json", revision=revision, **kwargs):
                return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, **kwargs)
    return None


def as_plain_model(model: Any) -> Network:
    """A loaded model as a plain causal LM. A peft model gives a merged copy, so that p includes its adapter."""
    model = getattr(model, "_orig_mod", model)  # undo torch.compile
    if isinstance(model, PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("A peft prompt-learning model cannot be a base model, as its adapter cannot be merged.")
        model = copy.deepcopy(model).merge_and_unload().requires_grad_()
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(
            f"The base model must be a causal language model, not {type(model).__name__}. "
            "Load it with AutoModelForCausalLM."
        )
    if model.config.model_type == "lhts":
        raise ValueError("This is already an LHTS model. Use it as it is, or load it with `from_pretrained`.")
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise ValueError(
            "This model has adapter layers inside it. Load the base model afresh, or give a `peft.PeftModel` "
            "(from `AutoPeftModelForCausalLM`), whose adapter is then merged into a copy."
        )
    keep_4bit_layout(model)
    return cast(Network, model)


def check_reloadable(network: Network) -> None:
    """Refuse the text half of a larger model, such as Emu3's, which transformers cannot build from its own config."""
    config_class = type(network.config)
    if config_class.__module__.startswith("transformers.models.") and config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"A checkpoint of {type(network).__name__} could not be loaded again, because AutoModelForCausalLM does "
            f"not know {config_class.__name__}. It can generate, but cannot be trained or saved."
        )


def _quantization(config: LHTSConfig) -> Origin:
    """The loading options that quantize p as it was when it was wrapped."""
    settings = getattr(config.text_config, "quantization_config", None)
    if settings is None:
        return {}
    settings = AutoQuantizationConfig.from_dict(settings if isinstance(settings, dict) else settings.to_dict())
    return {"quantization_config": settings, "dtype": config.text_config.dtype}


def load_base(config: LHTSConfig, origin: Origin, ref_model: ModelOrName | None = None, /, **kwargs: Any) -> Network:
    """The p of a checkpoint: `ref_model` if given, else the named model, else the copy saved beside it."""
    if ref_model is not None and not isinstance(ref_model, str | os.PathLike):
        model = as_plain_model(ref_model)
        check_is_base(model, config, "`ref_model`")
        return model
    kwargs.update(access_options(origin))
    if quantization := _quantization(config):
        kwargs = quantization | kwargs
        kwargs.pop("config", None)  # it would say that the stored weights are quantized already
    if ref_model is not None:
        name = os.fspath(ref_model)
    elif config.base_model_name_or_path is not None:
        name = config.base_model_name_or_path
        kwargs["revision"] = config.base_model_revision
    else:
        name = origin["name"]
        kwargs["revision"] = origin.get("revision")
        kwargs["subfolder"] = os.path.join(origin.get("subfolder") or "", REFERENCE_FOLDER)
        if config.kind == "full":  # this p has its own config, and may be another kind of model than q
            kwargs.pop("config", None)
    try:
        model = load_causal_lm(name, **kwargs)[0]
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not load this checkpoint's base model from {os.path.join(name, kwargs.get('subfolder', ''))}: "
            f"{error}\nIf it has moved, pass it to `from_pretrained` as `ref_model=`."
        ) from error
    check_is_base(model, config, name)
    return model


def note_copied_base(config: LHTSConfig, name: str | None) -> None:
    """Remember that the p saved inside this checkpoint is the Hub's model `name`, which is not ours to upload."""
    if name and not (os.path.isabs(name) or os.path.exists(name)):
        config.card = {**(config.card or {}), COPIED_BASE: name}


def pin_base(config: LHTSConfig, network: Network, origin: Origin) -> None:
    """Record `network` as p. Its name is kept only if loading that name gives the very same weights."""
    own = checksums(network)
    name = config.base_model_name_or_path
    revision = config.base_model_revision
    config.update({"base_model_name_or_path": None, "base_model_revision": None, "base_model_checksums": own})
    if not name:
        return
    try:
        named, name, revision = load_causal_lm(
            name, revision=revision, trust_remote_code=False, **access_options(origin), **_quantization(config)
        )
    except (OSError, ValueError, RuntimeError):
        note_copied_base(config, name)
        return
    found = checksums(named)
    exact = {torch.bfloat16: slice(0, 1), torch.float16: slice(1, 2)}.get(network.dtype, slice(0, 2))
    if found[exact] == own[exact]:
        config.update({"base_model_name_or_path": name, "base_model_revision": revision, "base_model_checksums": found})
