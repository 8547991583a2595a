"""`eval_loss` is minus the tempered ELBO of the model's own replies to held-out prompts.

The ELBO is log Z - KL(q_T || target), and log Z does not depend on the model. So this loss ranks checkpoints as their
distance to the run's target does. The training loss does not, since it only has the right gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..backends.torch.predictor import decode
from ..backends.torch.traces import ForkingReplies, gumbel_noise
from ..model.policy import Policy
from ..model.prefix import Prompts, pad_left
from ..sampling.length import CostTable, interpolate_costs, length_costs
from ..sampling.rules import Rules
from .batch_maker import BatchMaker
from .batches import Collated, mask_of, row_uniforms
from .calibration import calibrate
from .plan import Plan
from .sources import MODEL

_WINDOWS = 2**16


@dataclass
class CoupledReplies(ForkingReplies):
    """Draws replies with Gumbel noise, so that two similar models write the same text until they disagree.

    Each step has one long vector of noise, and a reply's own random number picks its window in that vector. A reply
    therefore does not depend on the others in its batch.
    """

    seed: int = 0

    def draw(self, log_proposal: Tensor, fractions: Tensor, rows: Tensor, places: Tensor, step: int) -> Tensor:
        size = log_proposal.shape[1]
        seed = int(np.random.SeedSequence([self.seed, step]).generate_state(1)[0])
        noise = gumbel_noise(size + _WINDOWS, torch.Generator().manual_seed(seed)).to(log_proposal.device)
        windows = (fractions[rows, places] * _WINDOWS).long()
        return (log_proposal[rows] + noise.unfold(0, size, 1)[windows]).argmax(-1)


class HeldOutElbo:
    """Measures batches of held-out rows. A row's temperature and random numbers depend only on its place."""

    def __init__(self, plan: Plan, batches: BatchMaker, key: tuple[int, ...], say: Callable[[str], None]) -> None:
        self.plan = plan
        self.batches = replace(batches, source=MODEL)
        self.key = key
        self.say = say
        self._myopic: dict[int, Tensor] = {}  # myopic sampling never changes, so each batch's ELBOs are kept

    def measure(self, inputs: Collated, first_row: int) -> tuple[Tensor, Tensor]:
        """Return the ELBO of each row under q_T, and under myopic sampling at the same T, in nats a reply."""
        model = self.plan.model
        steps = self.plan.reply_tokens
        replies = self.plan.args.samples_per_prompt
        tokens = self._prompts(inputs)
        uniforms = row_uniforms(self.key, first_row, len(tokens), 1 + replies * steps)
        temperatures = self.batches.temperatures(inputs, uniforms[:, 0])
        uniforms = uniforms[:, 1:].unflatten(1, (replies, steps))

        elbos = torch.zeros(2, len(tokens))
        limit = model.config.context_length
        rooms = torch.tensor([steps if limit is None else min(steps, limit - len(prompt)) for prompt in tokens])
        for room in rooms.unique().tolist():  # a corpus row's prompt may leave less of the context than `steps`
            rows = (rooms == room).nonzero()[:, 0]
            prompts = pad_left([tokens[row] for row in rows], model.config.start_token_id).at(temperatures[rows])
            own = uniforms[rows, :, :room]
            name = hash((repr(prompts.unpadded()), own.numpy().tobytes()))
            if name not in self._myopic:
                self._myopic[name] = self._elbos(prompts, own, None)
            elbos[:, rows] = torch.stack([self._elbos(prompts, own, model.policy()), self._myopic[name]])
        return elbos[0], elbos[1]

    def _prompts(self, inputs: Collated) -> list[list[int]]:
        labels = inputs["labels" if "labels" in inputs else "input_ids"]
        rows = zip(inputs["input_ids"].tolist(), labels.tolist(), mask_of(inputs).tolist(), strict=True)
        return [self.plan.prompt_of(list(compress(ids, mask)), list(compress(own, mask))) for ids, own, mask in rows]

    def _elbos(self, prompts: Prompts, uniforms: Tensor, q: Policy | None) -> Tensor:
        """Return the mean ELBO of each prompt's replies from `q`, or if that is None from myopic sampling.

        A step adds log S - mu - KL(q || m). That is summed over the vocabulary, so only the path is random.
        """
        batches = self.batches
        rules = Rules(uniforms.shape[2], batches.model.end_token_ids, should_stop=batches.stops.rule(prompts))
        method = CoupledReplies(rules, uniforms, on_policy=q is not None, seed=self.key[0])
        drawn = decode(method, prompts, batches.scorer.reference(), q).completions()
        scores = batches.batch_of_samples(prompts, drawn, torch.ones(len(uniforms), dtype=torch.bool)).scores
        assert scores is not None and scores.divergences is not None
        scores.length_costs = self._length_costs(scores.temperatures)
        steps = (scores.rewards - scores.divergences) * scores.segments.live
        return steps.sum(1).view(len(uniforms), -1).mean(1)

    def _length_costs(self, temperatures: Tensor) -> Tensor:
        config = self.plan.model.config
        if config.length_policy == "neutral" and config.length_costs is None:
            return interpolate_costs(self._stand_in_costs, temperatures)
        return length_costs(config, temperatures)

    @cached_property
    def _stand_in_costs(self) -> CostTable:
        """The neutral policy's length costs, measured here because a run on a file of pools has none of its own.

        They are measured as for a long run, so that `eval_loss` compares between runs of any length.
        """
        return calibrate(self.batches, self.plan.rows, math.inf, self.say)
