"""Sampling several replies to each prompt. Replies that have agreed so far are one row of the network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..lm.decode_loop import Extension, Prediction, decode
from ..lm.decode_vocabulary import invert, is_end, temper
from ..lm.model_policy import Policy
from ..lm.model_prefix import Prompts
from ..lm.sampling_traces import Trace


class Samples(NamedTuple):
    """Sampled tokens, with all that p computed on the way. Each is (replies, steps, ...), and 0 where not live."""

    live: Tensor
    tokens: Tensor
    forks: Tensor  # equal, within a step, for the replies to one prompt that agreed until then
    hidden: Tensor  # the state of p that the token was predicted from
    log_probs: Tensor  # log p(token)
    log_normalizers: Tensor  # log S at the prompt's temperature
    log_proposal: Tensor  # the token's log-probability where it was drawn from
    divergences: Tensor  # KL(q_T || m) at the step, or 0 with no q


class _State(NamedTuple):
    trace: Trace  # its `running` are the replies that have not ended
    seats: Tensor  # the running row of each of those
    owners: Tensor  # the prompt of each running row


@dataclass
class _ForkingReplies:
    uniforms: Tensor  # (prompts, replies, steps)
    end_token_ids: Sequence[int]
    tempered: bool
    on_policy: bool
    branches: int

    def init(self, prompts: Prompts) -> _State:
        replies = torch.arange(len(prompts.input_ids) * self.branches)
        return _State(Trace(len(replies), replies, []), replies // self.branches, torch.arange(len(prompts.input_ids)))

    def step(self, state: _State, prediction: Prediction) -> tuple[_State, Extension]:
        trace = state.trace
        device = prediction.log_p.device
        log_myopic, log_normalizers = temper(prediction.log_p, prediction.temperatures)
        log_proposal = log_myopic if self.tempered and not self.on_policy else prediction.log_q
        proposal = log_proposal.exp()
        fractions = self.uniforms[state.owners, :, len(trace.steps)].to(device, non_blocking=True)
        seats, places = torch.stack([state.seats, trace.running % self.branches]).to(device, non_blocking=True)
        drawn = invert(proposal.cumsum(-1), fractions)[seats, places]
        divergences = torch.zeros_like(log_normalizers)
        if self.on_policy:
            divergences = log_myopic.sub_(log_proposal).mul_(proposal).sum(-1).neg_()
        found = (prediction.log_p[seats, drawn], log_normalizers[seats], log_proposal[seats, drawn], divergences[seats])
        steps = [*trace.steps, (trace.running, (drawn, seats, prediction.hidden[seats], *found))]

        tokens = drawn.cpu()  # the step's one wait for the device
        going = ~is_end(tokens, self.end_token_ids) & (len(steps) < self.uniforms.shape[2])
        size = proposal.shape[1]
        children, new_seats = (state.seats * size + tokens)[going].unique(return_inverse=True)
        parents = children // size
        state = _State(Trace(trace.rows, trace.running[going], steps), new_seats, state.owners[parents])
        return state, Extension(parents, children % size)


def sample_replies(
    p: Policy, q: Policy | None, prompts: Prompts, uniforms: Tensor, end_token_ids: Sequence[int], tempered: bool
) -> Samples:
    """Independent replies, for `uniforms` of (prompts, replies, steps): from `q` if given, else from m or from p."""
    method = _ForkingReplies(uniforms, end_token_ids, tempered, q is not None, uniforms.shape[1])
    return Samples(*decode(method, prompts, p, q).trace.tables())
