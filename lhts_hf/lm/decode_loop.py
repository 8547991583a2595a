"""The decoding loop. Training, particles, evaluation and the benchmarks each give it a method."""

from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from transformers.integrations.fsdp import is_fsdp_managed_module

from .decode_rows import BatchDecoder, Decoder, Encoder, TreeDecoder, UnpaddedDecoder, encode_opening
from .model_network import evaluation_mode, traits_of
from .model_policy import Policy
from .model_prefix import Prompts

State = TypeVar("State")
_LARGEST_TREE = 64  # rows. Each row's attention passes over the others' columns too.


class Prediction(NamedTuple):
    """What the models say of each running row's next token. With no second policy, `log_q` is `log_p`."""

    hidden: Tensor  # (rows, width), of the first policy
    log_p: Tensor  # (rows, vocabulary)
    log_q: Tensor
    temperatures: Tensor  # (rows,), on the same device


class Extension(NamedTuple):
    """The rows that go on, on the CPU: each is the running row `parents[i]` followed by `tokens[i]`."""

    parents: Tensor
    tokens: Tensor


class Method(Protocol[State]):
    """A way to choose tokens."""

    branches: int  # the most rows that one prompt can have at once

    def init(self, prompts: Prompts) -> State: ...

    def step(self, state: State, prediction: Prediction) -> tuple[State, Extension]: ...


class Predictor:
    """p and, if given, q_T on the same rows, in as few passes as the model allows."""

    def __init__(self, p: Policy, q: Policy | None, prompts: Prompts, branches: int, encode: Encoder) -> None:
        self.p = p
        self.q = q
        self.temperatures = prompts.temperatures
        at_one = prompts._replace(temperatures=torch.ones_like(prompts.temperatures))
        # An adapter model at T = 1 is p, so both can ride in one batch and the weights are read once.
        self.stacked = q is not None and q.network is p.network
        if q is not None and self.stacked:
            passes = [(q, Prompts(*map(torch.cat, zip(at_one, prompts, strict=True))))]
        else:
            passes = [(policy, at_one if policy.prefix is None else prompts) for policy in (p, q) if policy is not None]
        wants_tree = len(prompts.input_ids) == 1 and 1 < branches <= _LARGEST_TREE
        self.tree = wants_tree and all(TreeDecoder.supports(policy) for policy, _ in passes)
        self.decoders = [self._decoder(policy, rows, encode) for policy, rows in passes]

    def _decoder(self, policy: Policy, prompts: Prompts, encode: Encoder) -> Decoder:
        if self.tree:
            return TreeDecoder(policy, prompts.input_ids[0, prompts.attention_mask[0] == 1], prompts.temperatures)
        if traits_of(policy.network).pads:
            return BatchDecoder(policy, prompts, encode)
        return UnpaddedDecoder(policy, prompts)

    def predict(self) -> Prediction:
        hidden = self.decoders[0].hidden
        logits = self.p.head(hidden)
        rows = len(self.temperatures)
        temperatures = self.temperatures.to(logits.device, non_blocking=True)
        log_p = log_q = self.p.normalize(logits[:rows], temperatures)
        if self.q is not None:
            q_logits = logits[rows:] if self.stacked else self.q.head(self.decoders[1].hidden).to(logits.device)
            log_q = self.q.normalize(q_logits, temperatures)
        return Prediction(hidden[:rows], log_p, log_q, temperatures)

    def advance(self, extension: Extension) -> None:
        parents, tokens = extension
        if self.stacked and not self.tree:
            parents = torch.cat([parents, parents + len(self.temperatures)])
            tokens = tokens.repeat(2)
        for decoder in self.decoders:
            decoder.advance(parents, tokens)
        self.temperatures = self.temperatures[extension.parents]


def decode(
    method: Method[State], prompts: Prompts, p: Policy, q: Policy | None = None, *, encode: Encoder = encode_opening
) -> State:
    """Run `method` until it extends no row. Rows that it does not extend cost nothing from then on.

    To run q_T with no p beside it, give it as `p`.
    """
    if is_fsdp_managed_module((q or p).network):  # processes would take different numbers of steps, and hang
        raise ValueError("A model that FSDP has sharded cannot sample this way. Save it, and load it whole.")
    prompts = Prompts(*(part.cpu() for part in prompts))
    with evaluation_mode(p.network), evaluation_mode((q or p).network), p.fast_products():
        predictor = Predictor(p, q, prompts, method.branches, encode)
        state = method.init(prompts)
        while True:
            state, extension = method.step(state, predictor.predict())
            if len(extension.tokens) == 0:
                return state
            predictor.advance(extension)
