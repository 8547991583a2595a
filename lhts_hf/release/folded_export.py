"""The targets `transformers` and `llama.cpp`: a whole stock model, fixed at one temperature."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..core.intervals import show
from ..hub.export_limits import WIDENABLE
from ..hub.prefix_token import with_prefix_token
from ..hub.stock_files import save_stock_model, save_tokenizer
from ..lm.load_base import load_causal_lm
from ..lm.load_start_token import sample_chat
from ..lm.model_network import Network
from ..lm.model_probes import examine
from ..model import LHTSForCausalLM
from . import commands
from .folding import fold
from .measuring import Distances, Meter, Sample, in_torch
from .options import ExportOptions
from .results import Written
from .source import Source


def _in_float32(model: LHTSForCausalLM) -> LHTSForCausalLM:
    """The model on the CPU in float32: itself, or else a copy. A quantized one stays, for `fold` to refuse."""
    is_plain = all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())
    if is_plain or getattr(model.language_model, "is_quantized", False):
        return model
    return torch.nn.Module.to(copy.deepcopy(model), "cpu", torch.float32)


def _write_model(folder: Path, source: Source, first: int | None, options: ExportOptions) -> Network:
    """Fold and save the model, and return it as it loads from the folder."""
    stock = fold(_in_float32(source.model), source.temperature, first, quantizable=options.target == "llama.cpp")
    save_stock_model(stock.to(getattr(torch, options.dtype or "float32")), folder)
    del stock
    loaded = load_causal_lm(str(folder))[0]
    examine(loaded)
    return loaded


def write_folded(folder: Path, source: Source, meter: Meter, options: ExportOptions) -> Written:
    config = source.model.config
    tokenizer = source.tokenizer
    for_llama_cpp = options.target == "llama.cpp"
    first = next(iter(config.start_tokens or sample_chat(tokenizer)), None)
    stock = _write_model(folder, source, first, options)
    prefix = len(source.model.get_input_embeddings().weight)
    replaces = config.start_token_id is None
    adds_bos = tokenizer is not None and bool(tokenizer.encode(""))
    # A chat that is rendered and then encoded should have one prefix token, so `encode` adds none where it can.
    only_chats_get_prefix = source.takes_chats and (replaces or not adds_bos)
    if tokenizer is not None and first is not None:
        # llama.cpp's converter knows a tokenizer by what it encodes a sample as, which must stay as in the base.
        on_encode = (adds_bos if for_llama_cpp else not only_chats_get_prefix) and not replaces
        tokenizer = with_prefix_token(tokenizer, first, prefix, on_encode=on_encode, replaces=replaces)
        save_tokenizer(tokenizer, folder, **({"add_bos_token": not replaces} if for_llama_cpp else {}))

    def predict(samples: Sequence[Sample]) -> Iterator[Tensor]:
        return in_torch(stock, 1.0)([Sample([prefix, *prompt[1:]], reply) for prompt, reply in samples])

    distances = Distances(meter.distance(predict), meter.myopic)
    if options.max_loss is not None and distances.export["value"] > options.max_loss:
        raise ValueError(
            f"Nothing was exported: this model loses {show(distances.export, 3)} nats a reply, which is over "
            f"--max_loss {options.max_loss:g}. Use --dtype float32."
        )
    notes = []
    if distances.export["value"] > distances.large_loss:
        notes.append(f"Rounding to {options.dtype} loses much of what was trained. float32 loses nothing.")
    if not for_llama_cpp:
        usage = partial(commands.for_transformers, source=source, only_chats_get_prefix=only_chats_get_prefix)
        return Written(usage, distances, notes)
    if stock.config.model_type in WIDENABLE:
        notes.append("This model is widened, so it is not for Ollama, which takes a head's size from the width.")
    return Written(partial(commands.for_llama_cpp, source=source), distances, notes)
