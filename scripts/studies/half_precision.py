"""How much of the chat release's adapter survives bf16 and float16, in decoding and in exports.

Usage: python scripts/studies/half_precision.py. It prints the table of docs/results/export.md.

Replies are sampled from q_T in float32, and every way of running the model predicts their tokens. The adapter's effect
is the change that it makes to the log-probabilities, against myopic temperature in the same precision. The share that
is kept is the slope of that effect on the effect in float32, weighted by q_T, so rounding noise does not count as loss.
"""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from lhts_hf import LHTSForCausalLM
from lhts_hf.backends.torch.predictor import TorchPredictor
from lhts_hf.backends.torch.probes import examine
from lhts_hf.core.intervals import mean, ratio, show
from lhts_hf.data.options import PromptOptions
from lhts_hf.hf.checkpoints import own_tokenizer
from lhts_hf.model.adapter import ScaledLoraLinear
from lhts_hf.model.conditioning import Merged, MergedLayer
from lhts_hf.model.network import Network
from lhts_hf.model.prefix import pad_left
from lhts_hf.release.folding import fold, lower_precision
from lhts_hf.release.lora_updates import load_peft_adapter, lora_updates, save_peft_adapter, stock_copy
from lhts_hf.release.measuring import REPLY_LENGTH, MeasuredReply, Meter, Predict, in_torch
from lhts_hf.release.source import ExportSource
from lhts_hf.sampling.loop import NO_EXTENSION, Extension, Start

RELEASE = Path(__file__).parents[2] / "model_cards/lhts-smollm2-135m-instruct"
T = 0.9
TOP = 256  # the likeliest tokens of each prediction are kept apart, and the rest are pooled


class ProductsInFloat32(TorchFunctionMode):
    """Multiply float16 matrices as a GPU does, with sums in float32. Most CPUs have no fast kernel for them."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func is torch.nn.functional.linear and args[0].dtype == torch.float16:
            widened: list[Any] = [None if part is None else part.float() for part in args]
            return func(*widened).half()
        return func(*args, **(kwargs or {}))


def by_forward(model: LHTSForCausalLM, samples: Sequence[MeasuredReply]) -> Iterator[Tensor]:
    for begin in range(0, len(samples), 8):
        batch = samples[begin : begin + 8]
        ids, mask, _ = pad_left([sample.inputs for sample in batch], None)
        rows = model(ids, mask, long_horizon_temperature=T, logits_to_keep=REPLY_LENGTH).logits
        yield from (row[-len(sample.reply) :] for row, sample in zip(rows, batch, strict=True))


def by_decoding(predictor: TorchPredictor, samples: Sequence[MeasuredReply]) -> Iterator[Tensor]:
    """The predictions that `LLM` samples from, a token at a time and with its cache."""
    rows = list(range(len(samples)))
    prompts = pad_left([sample.prompt for sample in samples], None).at(torch.full((len(rows),), T))
    extension, starts = NO_EXTENSION, [Start(prompts, "trained", 2)]
    found: list[list[Tensor]] = [[] for _ in rows]
    while rows:
        for row, log_q in zip(rows, predictor.advance(extension, starts).log_q, strict=True):
            found[row].append(log_q)
        going = [place for place, row in enumerate(rows) if len(found[row]) < len(samples[row].reply)]
        rows = [rows[place] for place in going]
        tokens = [samples[row].reply[len(found[row]) - 1] for row in rows]
        extension, starts = Extension(torch.tensor(going), torch.tensor(tokens)), []
    return map(torch.stack, found)


def by_whole_model(stock: Network, samples: Sequence[MeasuredReply]) -> Iterator[Tensor]:
    examine(stock)
    prefix = stock.config.bos_token_id
    return in_torch(stock, 1.0)([MeasuredReply([prefix, *prompt[1:]], reply) for prompt, reply in samples])


def ways(model: LHTSForCausalLM, exact: LHTSForCausalLM, whole: Network) -> Iterator[tuple[str, Predict]]:
    """Each way of running q_T in the precision of `model`. `exact` is the model in float32, and `whole` its export."""
    network = model.language_model
    yield "`forward`", partial(by_forward, model)
    yield "Decoding", partial(by_decoding, TorchPredictor(model.reference(), model.policy(), merges=True))
    if network.dtype == torch.bfloat16:
        layers = [layer for layer in network.modules() if isinstance(layer, ScaledLoraLinear)]
        sums = {layer: layer.weight + (1 - T) * layer.get_delta_weight("default") for layer in layers}
        rounded: Merged = {layer: MergedLayer(weight.bfloat16()) for layer, weight in sums.items()}
        merged = replace(model.policy(), merged=rounded)
        yield (
            "Control: the update rounded into the weights",
            partial(by_decoding, TorchPredictor(model.reference(), merged)),
        )
    with tempfile.TemporaryDirectory() as folder:
        save_peft_adapter(Path(folder), lora_updates(network, T), stock_copy(network), "base", None)
        yield "Adapter export, in peft", in_torch(load_peft_adapter(Path(folder), stock_copy(network)), T)
    with tempfile.TemporaryDirectory() as folder:
        lower_precision(copy.deepcopy(whole), exact.reference().network, network.dtype).save_pretrained(folder)
        exported: Any = AutoModelForCausalLM.from_pretrained(folder)
        yield "Whole export", partial(by_whole_model, exported)


def pooled(logits: Tensor, top: Tensor) -> Tensor:
    """Log-probabilities of the tokens in `top`, and last of all the others together."""
    log_probs = logits.log_softmax(-1)
    return torch.cat([log_probs.gather(1, top), log_probs.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)], 1)


def distances(targets: list[Tensor], tables: list[Tensor]) -> np.ndarray:
    return np.array([float((a.exp() * (a - b)).sum()) for a, b in zip(targets, tables, strict=True)])


def covariances(targets: list[Tensor], firsts: list[Tensor], seconds: list[Tensor]) -> np.ndarray:
    """For each reply, the covariance of two changes of the log-probabilities under q_T, summed over its tokens."""
    found = []
    for target, first, second in zip(targets, firsts, seconds, strict=True):
        weights = target.exp()
        found.append(float((weights * (first - (weights * first).sum(1, keepdim=True)) * second).sum()))
    return np.array(found)


@torch.no_grad()
def main() -> None:
    exact = LHTSForCausalLM.from_pretrained(RELEASE, dtype="float32")
    samples = Meter(exact, T, ExportSource(exact, own_tokenizer(exact), T).prompts(None, PromptOptions())).samples
    tops, targets = [], []
    for logits in by_forward(exact, samples):
        tops.append(logits.topk(TOP).indices)
        targets.append(pooled(logits, tops[-1]))

    def tables(predict: Predict) -> list[Tensor]:
        return list(map(pooled, predict(samples), tops))

    myopic = tables(in_torch(exact.language_model, T))
    effect = list(map(torch.sub, targets, myopic))
    print(f"{len(samples)} replies. Myopic temperature is {show(mean(distances(targets, myopic)), 3)} nats from q_T.")
    print("| Precision | Run as | Nats from `forward` | Nats from float32 | Effect kept, % |\n|---|---|---|---|---|")
    whole = fold(exact, T)
    for dtype in ("bfloat16", "float16"):
        model = LHTSForCausalLM.from_pretrained(RELEASE, dtype=dtype)
        myopic = tables(in_torch(model.language_model, T))
        own = None
        for name, predict in ways(model, exact, whole):
            found = tables(predict)
            own = own or found
            shared = covariances(targets, list(map(torch.sub, found, myopic)), effect)
            kept = ratio(100 * shared, covariances(targets, effect, effect))
            figures = [show(mean(distances(other, found)), 4) for other in (own, targets)]
            print(f"| {dtype} | {name} | {' | '.join(figures)} | {show(kept, 1)} |", flush=True)


if __name__ == "__main__":
    with ProductsInFloat32():
        main()
