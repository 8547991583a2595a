"""Get a model ready to train, by fixing its frozen reference p and adding its adapter."""

import copy
import os

import torch
from peft import LoraConfig, PeftModel
from torch import nn
from transformers import PreTrainedTokenizerBase
from transformers.activations import NewGELUActivation

from ..backends.torch.probes import check_separable
from ..hf.auto import load_model
from ..hf.modeling import LHTSForCausalLM
from ..hf.tokenizers import adopt_tokenizer
from ..hub.card import find_license
from ..model.adapter import SCALED, SKIPPED, adapter_settings, inject_adapter
from ..model.frozen_updates import absorb_updates
from ..model.loading import ModelOrName, access_options, as_plain_model, load_causal_lm
from ..model.network import Network
from ..model.placement import is_offloaded
from ..model.reference import check_reloadable, load_base, note_copied_base, pin_base
from ..model.user_adapter import adapter_of, set_adapter_of
from .lora_targets import with_usable_targets
from .sources import MYOPIC, SampleSource


def _is_yet_to_be_trained(model: PeftModel) -> bool:
    """Say whether this LoRA is meant to be trained, because it is still zero or it wraps an LHTS model."""
    ups = [weight for name, weight in model.named_parameters() if ".lora_B." in name]
    return isinstance(model.get_base_model(), LHTSForCausalLM) or (bool(ups) and not any(up.any() for up in ups))


def as_lhts_model(model: ModelOrName, tokenizer: PreTrainedTokenizerBase | None = None) -> LHTSForCausalLM:
    """Return the model to train for an LHTS model, a stock or peft model, or a name. `tokenizer` is the caller's."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PeftModel) and _is_yet_to_be_trained(model):
        raise ValueError(
            "LHTSTrainer adds LoRA itself, so that it can scale it by 1 - T: pass the model without peft, and the "
            "LoraConfig as `peft_config=`. A peft model is taken only as a finetune of yours to start from."
        )
    if isinstance(model, str | os.PathLike):
        wrapped = load_model(model)
    elif isinstance(model, LHTSForCausalLM):
        wrapped = model
    elif getattr(getattr(model, "config", None), "model_type", None) == "lhts":
        raise ValueError("This model runs a checkpoint's own code. Load it with `LHTSForCausalLM.from_pretrained`.")
    else:
        wrapped = LHTSForCausalLM.from_base(model)
    adopt_tokenizer(wrapped, tokenizer, is_callers=wrapped is model)
    return wrapped


def prepare_model(
    model: LHTSForCausalLM,
    ref_model: ModelOrName | None,
    peft_config: LoraConfig | None,
    lookahead_rank: int | None,
    source: SampleSource = MYOPIC,
    scaled_adapter: bool = True,
) -> None:
    """Fix which model p is, and add what is to be trained. `source` has the default of `lookahead_rank`."""
    config = model.config
    language_model = model.language_model
    started = config.kind != "untrained"
    if is_offloaded(model):
        raise ValueError("An offloaded model cannot be trained. Load it without `max_memory` and `offload_folder`.")
    if getattr(language_model, "is_quantized", False):
        has_adapter = peft_config is not None or config.kind == "adapter"
        if not has_adapter or language_model.quantization_method != "bitsandbytes":
            raise ValueError(
                "A quantized base model can be trained only with LoRA, and only if bitsandbytes quantized it. "
                "Pass a `peft_config`, or load the model in bf16 or float32."
            )
    if ref_model is not None and (peft_config is not None or config.kind == "adapter"):
        raise ValueError("With LoRA the reference is the model with its adapter off. Remove `ref_model`.")
    settings = None if peft_config is None else adapter_settings(peft_config)
    stored = {name: value for name, value in (config.adapter or {}).items() if name not in (SKIPPED, SCALED)}
    if started and settings is not None and settings != stored:
        raise ValueError("This model is already set up for training in another way. Remove `peft_config`.")
    if not scaled_adapter and config.is_base_at_one and started:
        raise ValueError("This model's adapter is already scaled by 1 - T. Remove `scaled_adapter`.")
    if started and lookahead_rank not in (None, 0, config.lookahead_rank):
        raise ValueError(
            f"This model already has `lookahead_rank={config.lookahead_rank}`. Remove the option, or give 0."
        )
    if settings is None and config.kind != "adapter" and language_model.dtype == torch.float16:
        raise ValueError("float16 weights cannot be trained. Load the model in float32 and set `fp16=True`.")
    if started:
        if ref_model is not None:
            model.set_reference(_frozen(load_base(config, model.origin, model.base_adapter, ref_model), language_model))
        model.reference()
        if lookahead_rank == 0:  # the adapter is to take over what the term did
            set_lookahead(model, 0)
        return

    check_reloadable(as_plain_model(model.reference().network))
    access = access_options(model.origin)
    licence = find_license(config.base_model_name_or_path, revision=config.base_model_revision, **access)
    config.card = {**licence, **(config.card or {})}
    if settings is not None:
        settings = with_usable_targets(language_model, settings) | ({} if scaled_adapter else {SCALED: False})
        pin_base(config, language_model, access)
        inject_adapter(language_model, settings)
        config.adapter = settings
    else:
        reference = language_model
        if isinstance(ref_model, str | os.PathLike):
            reference, config.base_model_name_or_path, config.base_model_revision = load_causal_lm(
                os.fspath(ref_model), **access
            )
        elif ref_model is not None:
            if isinstance(ref_model, LHTSForCausalLM) and ref_model.config.kind == "untrained":
                ref_model = ref_model.language_model
            reference = as_plain_model(ref_model)
            config.base_model_name_or_path = reference.name_or_path
            config.base_model_revision = None
        if reference.get_output_embeddings().weight.shape[0] != language_model.get_output_embeddings().weight.shape[0]:
            raise ValueError("`ref_model` has another vocabulary size than the model. Both need the same tokens.")
        if reference is not language_model:
            check_separable(reference)
            if reference.config.to_diff_dict() != language_model.config.to_diff_dict():
                note_copied_base(config, config.base_model_name_or_path)
                config.base_model_name_or_path = None  # a named p is loaded with q's config
        pin_base(config, reference, access)
        model.set_reference(_frozen(reference, language_model))
        model.base_adapter = adapter_of(reference)
        absorb_updates(language_model)  # all weights are trained, so q holds a user's adapter in them
        set_adapter_of(language_model, None)
        config.base_finetuned = True
    _describe_adapter(model)
    if lookahead_rank is None:
        lookahead_rank = source.lookahead_rank if settings is not None and config.myopic_skip else 0
    set_lookahead(model, lookahead_rank)


def _describe_adapter(model: LHTSForCausalLM) -> None:
    """Note in the config which adapter of the user's is part of p, with its licence."""
    adapter = model.base_adapter
    if adapter is None:
        model.config.base_adapter = None
    elif adapter.name or model.config.base_adapter is None:  # a checkpoint's copy keeps what its config says
        licence = find_license(adapter.name, revision=adapter.revision, **access_options(model.origin))
        model.config.base_adapter = adapter.record | licence


def set_lookahead(model: LHTSForCausalLM, rank: int) -> None:
    """Give the model a new lookahead term of this rank, or with 0 none, in place of any that it has."""
    model.lookahead = None
    model.config.lookahead_rank = 0
    if rank:
        parts = model.language_model.modules()
        has_bias = any(isinstance(part, nn.LayerNorm) and part.bias is not None for part in parts)
        model.config.lookahead_is_linear = not has_bias  # so that `lhts export` can fold it
        model.add_lookahead(rank)


def _frozen(reference: Network, trained: nn.Module) -> Network:
    """Return `reference` without gradients. It is copied first if it shares weights with the trained model."""
    if set(reference.parameters()) & set(trained.parameters()):
        reference = copy.deepcopy(reference)
    return reference.requires_grad_(False).eval()


def disable_dropout(model: nn.Module) -> None:
    """Zero the base model's dropout rates. Its config, and a LoRA dropout that was asked for, are left alone."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout" not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in key or key == "layerdrop"):
                setattr(module, key, 0.0)


def fuse_activations(model: nn.Module) -> None:
    """Swap GPT-2's GELU, which is spelled out in eight steps, for torch's single kernel of the same formula."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU("tanh"))
