"""Which exports a model can have, known before it is trained."""

import torch
from torch import Tensor, nn

from ..lm.load_placement import execution_device
from ..lm.model_network import Network, body_of, evaluation_mode, logit_cap
from ..lm.modeling import LHTSForCausalLM

WIDENABLE = ("llama", "mistral", "qwen3")  # RMSNorm throughout, and a head size that is independent of the width


def final_layer_norm(network: Network) -> str | None:
    """The name of the LayerNorm, with a weight and a bias, whose output is the last hidden state."""
    outputs: dict[str, Tensor] = {}
    hooks = [
        module.register_forward_hook(lambda _, inputs, output, name=name: outputs.update({name: output}))
        for name, module in network.named_modules()
        if isinstance(module, nn.LayerNorm) and module.bias is not None
    ]
    if not hooks:
        return None
    ids = torch.tensor([[0, 1]], device=execution_device(network.get_input_embeddings()))
    with evaluation_mode(network):
        hidden = body_of(network)(input_ids=ids, use_cache=False)[0]
    for hook in hooks:
        hook.remove()
    return next((name for name, output in outputs.items() if torch.equal(output.flatten(), hidden.flatten())), None)


def folding_obstacle(network: Network) -> str | None:
    """Why one temperature cannot be folded into a whole stock model of this kind. None if it can."""
    config = network.config
    if getattr(network, "is_quantized", False):
        return "its base model is quantized"
    if logit_cap(config):
        return "its logits are capped, so the prefix token could not be kept from being emitted"
    if config.get_text_config() is not config:
        return "it is not a plain text model"
    if config.model_type in WIDENABLE or network.get_output_embeddings().bias is not None or final_layer_norm(network):
        return None
    return (
        f"{config.model_type} has no output bias and no final LayerNorm with one, so the prefix token could not be "
        f"kept from being emitted. Of such models, {', '.join(WIDENABLE)} are supported"
    )


def export_remark(model: LHTSForCausalLM) -> str | None:
    """What to warn of when training starts, if the result will not export for other engines."""
    if model.config.kind != "full":
        return None
    remedy = "To export an adapter, train with LoRA: --lora_rank, or `peft_config`."
    if obstacle := folding_obstacle(model.language_model):
        return (
            "The result of this run will not export for other engines: all weights are trained, so it is no adapter, "
            f"and it cannot be folded into a stock model either, since {obstacle}. {remedy}"
        )
    if model.language_model.config.model_type in WIDENABLE:
        return (
            "The result of this run will not export as an adapter or for Ollama, since all weights are trained. It "
            f"will export only as a widened model, for transformers and llama.cpp. {remedy}"
        )
    return None
