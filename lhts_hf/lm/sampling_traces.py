"""Sampling that records values of the caller's choice at every step, for calibration and for measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .decode_loop import Extension, Prediction
from .decode_torch import decode
from .decode_vocabulary import draw, is_end, pick, temper
from .model_policy import Policy
from .model_prefix import Prompts

# From a prediction, the running rows and the step's index: the tokens, then any values to keep for each row.
Choose = Callable[[Prediction, Tensor, int], Sequence[Tensor]]


class Trace(NamedTuple):
    rows: int
    running: Tensor  # the prompt of each row that has not ended
    steps: list[tuple[Tensor, Sequence[Tensor]]]  # the running rows of each step, and what was chosen for them

    def tables(self) -> list[Tensor]:
        """Whether each row was running at each step, and then each chosen value, 0 where not: (rows, steps, ...)."""
        live = torch.zeros(len(self.steps), self.rows, dtype=torch.bool)
        for index, (running, _) in enumerate(self.steps):
            live[index, running] = True
        tables = []
        for parts in zip(*(chosen for _, chosen in self.steps), strict=True):
            tables.append(parts[0].new_zeros(*live.shape, *parts[0].shape[1:]))
            tables[-1][live.to(parts[0].device)] = torch.cat(parts)
        return [table.transpose(0, 1).contiguous() for table in (live.to(tables[0].device), *tables)]


@dataclass
class IndependentRows:
    choose: Choose
    max_new_tokens: int
    end_token_ids: Sequence[int]
    branches: int = 1

    def init(self, prompts: Prompts) -> Trace:
        return Trace(len(prompts.input_ids), torch.arange(len(prompts.input_ids)), [])

    def step(self, state: Trace, prediction: Prediction) -> tuple[Trace, Extension]:
        chosen = self.choose(prediction, state.running, len(state.steps))
        steps = [*state.steps, (state.running, chosen)]
        tokens = chosen[0].cpu()  # the step's one wait for the device
        going = (~is_end(tokens, self.end_token_ids) & (len(steps) < self.max_new_tokens)).nonzero()[:, 0]
        return Trace(state.rows, state.running[going], steps), Extension(going, tokens[going])


class Completions(NamedTuple):
    """Sampled tokens, with all that p computed on the way. Each is (rows, steps, ...), and 0 where not live."""

    live: Tensor
    tokens: Tensor
    hidden: Tensor  # the state of p that the token was predicted from
    log_probs: Tensor  # log p(token)
    log_normalizers: Tensor  # log S at the row's temperature
    log_proposal: Tensor  # the token's log-probability where it was drawn from
    divergences: Tensor  # KL(q_T || m) at the step, or 0 with no q


def completing(
    uniforms: Tensor, end_token_ids: Sequence[int], myopic: bool = True, steered: bool = False
) -> IndependentRows:
    """The method of `sample_completions`, for any predictor. The tables of its trace are `Completions`."""

    def choose(prediction: Prediction, running: Tensor, step: int) -> Sequence[Tensor]:
        log_myopic, log_normalizers = temper(prediction.log_p, prediction.temperatures)
        log_proposal = log_myopic if myopic and not steered else prediction.log_q
        proposal = log_proposal.exp()
        tokens = draw(proposal, uniforms[running, step].to(proposal.device, non_blocking=True))
        divergences = torch.zeros_like(log_normalizers)
        if steered:
            divergences = proposal.mul_(log_proposal - log_myopic).sum(-1)
        log_probs = pick(prediction.log_p, tokens)
        return tokens, prediction.hidden, log_probs, log_normalizers, pick(log_proposal, tokens), divergences

    return IndependentRows(choose, uniforms.shape[1], end_token_ids)


def sample_completions(
    p: Policy,
    prompts: Prompts,
    uniforms: Tensor,
    end_token_ids: Sequence[int],
    myopic: bool = True,
    q: Policy | None = None,
) -> Completions:
    """Continue `prompts` by a token for each column of `uniforms`: from `q` if given, else from m or from p."""
    return Completions(*decode(completing(uniforms, end_token_ids, myopic, q is not None), prompts, p, q).tables())
