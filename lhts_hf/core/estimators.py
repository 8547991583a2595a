"""Our estimators, which turn the base model's scores into a weight on each token's log loss.

None of these is in the paper. Its own estimator is in training/objective.py, and docs/method.md derives them all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .chunked_loss import Bonuses
from .statistics import Reduce, RunningMean, RunningRidge
from .value_network import ValueNetwork
from .weights import Segments, clipped_weights, discounted_sums, leave_one_out, log_lookahead

INDICES = 1024  # Later tokens of a reply share the last index's baseline.
MIN_COUNT = 32  # An index with fewer observations borrows from its neighbours.
_MAX_EXPONENT = 300.0  # exp of this still sums safely in float64
_MAX_LOG_RATIO = 40.0
_LEAST_CHANCE = 1e-6  # A rarer token's correction is not scaled up further.
_LEAST_EXCESS = 1e-3  # Closer to T = 1 than this, an advantage is only rounding error.

Statistic = RunningMean | RunningRidge | ValueNetwork


class Siblings(NamedTuple):
    """The tokens that were run and compared at each step of a sampled reply.

    A step has one slot for each candidate, and a last slot for a drawn token that was no candidate.

    Attributes:
        tokens: The token in each slot, (live tokens, slots).
        log_myopic: Its log-probability under myopic temperature, which is -inf for an empty slot.
        lookaheads: The estimate U of the log of its lookahead.
        drawn: The slot that the reply went on with, (live tokens,).
        future: The value estimate W that was used for the step's own prefix, (live tokens,).
        states: The states of p that W read there, (live tokens, width), on p's device.
    """

    tokens: Tensor
    log_myopic: Tensor
    lookaheads: Tensor
    drawn: Tensor
    future: Tensor
    states: Tensor

    @property
    def drew_other(self) -> Tensor:
        """Whether each step drew a token that was no candidate."""
        return self.drawn == self.tokens.shape[1] - 1


@dataclass
class Scores:
    """What the base model p says about a batch. Tensors are on the CPU and are (rows, length), unless noted.

    Attributes:
        segments: Which tokens are trained, and where their sums stop.
        log_probs: log p(x) for each token x.
        log_normalizers: log S, where S is the sum of p^(1/T) over the vocabulary.
        log_proposal: The token's log-probability under the distribution that it was drawn from.
        temperatures: The long horizon temperature of each row, (rows,).
        length_costs: The cost mu of one step at that temperature, (rows,).
        bins: The temperature bin of each row, (rows,).
        hidden: The state of p that each token was predicted from, (live tokens, width), on p's device.
        max_length: The most tokens in a reply, if the rows were sampled.
        after_repeat: The steps that follow a repeated n-gram, which may earn no more than an average step.
        divergences: KL(q || m) at each step, if the rows were sampled from q.
        forks: Within a column, a number that is equal for the replies to one prompt that agreed until then.
        siblings: The tokens that were compared at each step, if the sample source is "siblings".
    """

    segments: Segments
    log_probs: Tensor
    log_normalizers: Tensor
    log_proposal: Tensor
    temperatures: Tensor
    length_costs: Tensor
    bins: Tensor
    hidden: Tensor
    max_length: int | None = None
    after_repeat: Tensor | None = None
    divergences: Tensor | None = None
    forks: Tensor | None = None
    siblings: Siblings | None = None

    @property
    def repeat_costs(self) -> Tensor:
        """The amount that `neutral_repeats` takes off log S at each step, beyond the length cost."""
        if self.after_repeat is None:
            return torch.zeros_like(self.log_normalizers)
        return (self.log_normalizers - self.length_costs[:, None]).clamp(min=0) * self.after_repeat

    @property
    def rewards(self) -> Tensor:
        """The amount that each step adds to the log of the target, beyond the myopic log-probability of its token."""
        return self.log_normalizers - self.length_costs[:, None] - self.repeat_costs

    def per_token(self, row_values: Tensor) -> Tensor:
        """Repeat each row's value for each of the row's trained tokens."""
        return row_values[:, None].expand_as(self.segments.live)[self.segments.live]


class Weights(NamedTuple):
    """What an estimator gives for a batch. Each tensor is (live tokens,).

    Attributes:
        log_loss: The factor on -log q(x).
        importance: The plain importance weight, from which the effective sample size is logged.
        clipped: Whether that weight was clipped.
        bonuses: Rewards for q's probability of other tokens than the one that was drawn.
    """

    log_loss: Tensor
    importance: Tensor
    clipped: Tensor
    bonuses: Bonuses | None = None


class Estimator:
    """Weighs the tokens of a batch, and keeps the running statistics that its baselines need.

    Attributes:
        teacher_weight: The factor on the cross-entropy from the teacher to q.
        tempered_teacher: Whether the teacher is myopic temperature m. Otherwise it is p.
        reverse_kl: Whether the loss includes KL(q || teacher).
        needs_scale: Whether the loss's size depends so much on T that each temperature's loss is normalised.
        needs_warm_up: Whether the baselines must be fitted to the first batch before they are used.
    """

    teacher_weight: float
    tempered_teacher: bool
    reverse_kl = False
    needs_scale = True
    needs_warm_up = True

    def __init__(self, horizon: int, clip: float, statistics: dict[str, Statistic]) -> None:
        self.horizon = horizon
        self.clip = clip
        self.statistics = statistics

    def weights(self, scores: Scores) -> Weights:
        raise NotImplementedError

    def observe(self, scores: Scores, only: str | None = None) -> None:
        """Note a batch in the pending sums of every statistic, or `only` of the one so named."""
        raise NotImplementedError

    def warm_up(self, batches: list[Scores], reduce: Reduce) -> None:
        """Fit each baseline to `batches`, in order, since a later one corrects the earlier ones."""
        for name, statistic in self.statistics.items():
            for scores in batches:
                self.observe(scores, only=name)
            statistic.commit(reduce)


class ControlVariateEstimator(Estimator):
    """Sums over the vocabulary where that is free, and samples only the lookahead.

    The baseline has two parts. A ridge regression predicts the log lookahead from p's state *before* the token. A
    log-mean-exp of what is left, for each temperature bin and index, then holds the mean weight near 1.
    """

    teacher_weight = 1.0
    tempered_teacher = True

    def __init__(self, horizon: int, clip: float, bins: int, width: int) -> None:
        self.from_prefix = RunningRidge(width)
        self.remainder = RunningMean(bins, INDICES, MIN_COUNT, decay=0.95)
        super().__init__(horizon, clip, {"from_prefix": self.from_prefix, "remainder": self.remainder})

    def _terms(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return for each trained token its log ratio of m to the proposal, its log lookahead, the size that this
        lookahead scales with, and its index.
        """
        segments = scores.segments
        alpha = 1 / scores.temperatures[:, None]
        log_ratios = alpha * scores.log_probs - scores.log_normalizers - scores.log_proposal
        lookahead = log_lookahead(scores.rewards, log_ratios, segments, self.horizon)[segments.live]
        index = segments.index[segments.live]
        ahead = torch.full_like(index, self.horizon - 1)
        if scores.max_length is not None:
            ahead = torch.minimum(ahead, scores.max_length - 1 - index)
        return log_ratios[segments.live], lookahead, scores.per_token(alpha[:, 0] - 1) * ahead, index

    def weights(self, scores: Scores) -> Weights:
        log_ratios, lookahead, size, index = self._terms(scores)
        remainder = self.remainder.means(scores.per_token(scores.bins), index, default=1).log()
        log_weights = lookahead - self.from_prefix.predict(scores.hidden, size) - remainder
        ratios = clipped_weights(log_ratios, _MAX_LOG_RATIO)
        weights = clipped_weights(log_weights, self.clip)
        return Weights(ratios * (weights - 1), ratios * weights, log_weights > self.clip)

    def observe(self, scores: Scores, only: str | None = None) -> None:
        _, lookahead, size, index = self._terms(scores)
        if only in (None, "from_prefix"):
            self.from_prefix.observe(scores.hidden, size, lookahead)
        if only in (None, "remainder"):
            residuals = (lookahead - self.from_prefix.predict(scores.hidden, size)).clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
            self.remainder.observe(residuals.exp(), scores.per_token(scores.bins), index)


class PolicyGradientEstimator(Estimator):
    """Weighs each token of q's own samples by its advantage, so that the loss climbs the tempered ELBO.

    A step's reward, log S - mu - KL(q || m), is known before its token is drawn. A ridge regression on p's state
    predicts the discounted rewards after it. That is both the baseline and the stand-in for the far future.
    """

    teacher_weight = 0.0
    tempered_teacher = True
    reverse_kl = True
    needs_scale = False  # an ELBO is in nats at every T

    TRACE = 0.9  # This lambda says how far an advantage follows sampled rewards before it trusts the prediction.

    def __init__(self, horizon: int, max_length: int, width: int) -> None:
        self.is_exact = horizon >= max_length and horizon > 1
        self.discount = 1.0 if self.is_exact else 1 - 1 / horizon
        self.max_length = max_length
        self.future = RunningRidge(width + 1, decay=0.98)
        super().__init__(horizon, torch.inf, {"future": self.future})

    def _terms(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return for each trained token the regression's features, factor and prediction, and the advantage."""
        live = scores.segments.live
        excess = scores.per_token(1 / scores.temperatures - 1)  # rewards are about this times an entropy
        own = (scores.rewards[live] / excess).nan_to_num(0, 0, 0)
        features = torch.cat([scores.hidden.float(), own.to(scores.hidden.device)[:, None]], 1)
        steps_left = self.max_length - 1 - scores.segments.index[live]
        reach = torch.cat([torch.zeros(1), (self.discount ** torch.arange(1, self.max_length)).cumsum(0)])
        factors = excess * reach[steps_left]
        future = torch.zeros(live.shape).masked_scatter(live, self.future.predict(features, factors))
        rewards = scores.rewards if scores.divergences is None else scores.rewards - scores.divergences
        # V = reward + future, and the return after a token is gamma * ((1 - lambda) * V + lambda * its own return).
        trace = 1.0 if self.is_exact else self.TRACE
        returns = self.discount * discounted_sums(rewards + (1 - trace) * future, live, self.discount * trace)
        return features, factors, future[live], (returns - future)[live]

    def weights(self, scores: Scores) -> Weights:
        advantages = self._terms(scores)[3]
        if scores.forks is not None:
            live = scores.segments.live
            advantages = leave_one_out(advantages, (scores.forks * live.shape[1] + torch.arange(live.shape[1]))[live])
        return Weights(advantages, torch.ones_like(advantages), torch.zeros_like(advantages, dtype=torch.bool))

    def observe(self, scores: Scores, only: str | None = None) -> None:
        features, factors, future, advantages = self._terms(scores)
        self.future.observe(features, factors, future + advantages)


class SiblingEstimator(Estimator):
    """Compares the few likely tokens of each step with each other, so that the comparison has no sampling noise.

    A token's lookahead U is the reward of the step after it, which is exact, plus an estimate W of all later rewards.
    Its advantage A is U less the mean over the step's candidates. The loss is KL(q || m) - sum_k q(k) A_k, whose
    optimum is proportional to m * exp(A).

    W is fitted as the run goes. It is a ridge regression on p's middle state, which is useful after a step or two, plus
    a small network on that and the last state, which slowly learns what the regression leaves.
    """

    teacher_weight = 0.0
    tempered_teacher = True
    reverse_kl = True
    needs_scale = False
    needs_warm_up = False  # With W = 0, the first step already aims at the target of horizon 2.

    TRACE = 0.75  # W's target adds this share of the error that W makes one step later.
    CORRECTION = 0.5  # A drawn token's advantage gets this share of W's later errors. More is noisier, and less biased.
    CORRECTION_TRACE = 0.9
    FADE = 0.7  # Near the end of a reply, W is scaled by 1 - FADE^(steps left).

    def __init__(self, horizon: int, max_length: int, bins: int, width: int) -> None:
        self.max_length = max_length
        self.width = width
        # U counts the next reward in full, so this discount gives all of its rewards a weight of horizon - 1.
        self.discount = 1.0 if horizon >= max_length else 1 - 1 / max(horizon - 1, 1)
        self.linear = RunningRidge(width + 4, decay=0.98)
        self.network = ValueNetwork(2 * width + 4)
        self.others = RunningMean(bins, decay=0.98)  # This is the mean A / (1/T - 1) of drawn non-candidates.
        super().__init__(horizon, torch.inf, {"linear": self.linear, "network": self.network, "others": self.others})

    def _inputs(self, states: Tensor, log_s: Tensor, temperatures: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return W's features, and the factor on its prediction, for the prefixes at these indices."""
        excess = 1 / temperatures - 1  # A reward is about this times an entropy.
        steps_left = self.max_length - 1 - index
        fade = 1 - self.FADE**steps_left
        reach = torch.cat([torch.zeros(1), (self.discount ** torch.arange(1, self.max_length)).cumsum(0)])
        own = torch.stack([log_s / excess, reach[steps_left] / fade, steps_left / self.max_length, temperatures], 1)
        return torch.cat([states.float(), own.nan_to_num(0, 0, 0).to(states.device)], 1), excess * fade

    def predict_future(self, states: Tensor, log_s: Tensor, temperatures: Tensor, index: Tensor) -> Tensor:
        """Return W for prefixes of `index` reply tokens: what the steps after their next token will earn."""
        features, factors = self._inputs(states, log_s, temperatures, index)
        return self.linear.predict(features[:, self.width :], factors) + self.network.predict(features, factors)

    @staticmethod
    def _advantages(siblings: Siblings) -> Tensor:
        """Subtract from each slot's lookahead the mean over the step's candidates, weighted by m."""
        shares = siblings.log_myopic[:, :-1].softmax(1)
        return siblings.lookaheads - (shares * siblings.lookaheads[:, :-1]).sum(1, keepdim=True)

    def weights(self, scores: Scores) -> Weights:
        siblings = scores.siblings
        assert siblings is not None
        # All other tokens have one advantage. It is taken off every token, which leaves the gradient unchanged.
        others = scores.per_token(self.others.means(scores.bins).float() * (1 / scores.temperatures - 1))
        advantages = self._advantages(siblings) - others[:, None]
        # Only the drawn token shows what its estimate missed. Divided by its chance, that is right on average.
        live = scores.segments.live
        missed = self._later_errors(scores, self.CORRECTION_TRACE) + advantages[:, -1] * siblings.drew_other
        corrections = self.CORRECTION * missed / scores.log_proposal[live].exp().clamp(min=_LEAST_CHANCE)
        advantages[:, -1] = 0
        advantages = advantages.scatter_add(1, siblings.drawn[:, None], corrections[:, None])
        zeros = torch.zeros_like(others)
        bonuses = Bonuses(siblings.tokens, advantages.masked_fill(siblings.log_myopic.isinf(), 0))
        return Weights(zeros, zeros + 1, zeros.bool(), bonuses)

    def _errors(self, siblings: Siblings) -> Tensor:
        """Return how far W at each live token falls short of what the lookaheads of that step say."""
        backup = (siblings.log_myopic[:, :-1].log_softmax(1) + siblings.lookaheads[:, :-1]).logsumexp(1)
        return self.discount * torch.where(siblings.drew_other, siblings.lookaheads[:, -1], backup) - siblings.future

    def _later_errors(self, scores: Scores, trace: float) -> Tensor:
        """Sum W's errors at the steps after each live token. The first counts in full, and later ones fade."""
        assert scores.siblings is not None
        live = scores.segments.live
        errors = torch.zeros(live.shape).masked_scatter(live, self._errors(scores.siblings))
        return discounted_sums(errors, live, self.discount * trace)[live]

    def future_targets(self, scores: Scores) -> Tensor:
        """Return the value that W is fitted to at each live token."""
        assert scores.siblings is not None
        later = self.discount * self.TRACE * self._later_errors(scores, self.TRACE)
        return scores.siblings.future + self._errors(scores.siblings) + later

    def observe(self, scores: Scores, only: str | None = None) -> None:
        siblings = scores.siblings
        assert siblings is not None
        live = scores.segments.live
        temperatures = scores.per_token(scores.temperatures)
        index = scores.segments.index[live]
        features, factors = self._inputs(siblings.states, scores.log_normalizers[live], temperatures, index)
        targets = self.future_targets(scores)
        middle = features[:, self.width :]
        self.linear.observe(middle, factors, targets)
        self.network.observe(features, factors, targets - self.linear.predict(middle, factors))
        excess = 1 / temperatures - 1
        counted = siblings.drew_other & (excess.abs() > _LEAST_EXCESS)
        advantages = self._advantages(siblings)[:, -1] / excess
        self.others.observe(advantages[counted], scores.per_token(scores.bins)[counted])


class PoolEstimator(Estimator):
    """Gives plain log loss on pools of particles. A reply's weight in its pool is applied as its row's share."""

    teacher_weight = 0.0
    tempered_teacher = True
    needs_scale = False
    needs_warm_up = False

    def __init__(self) -> None:
        super().__init__(1, torch.inf, {})

    def weights(self, scores: Scores) -> Weights:
        ones = torch.ones(int(scores.segments.live.sum()))
        return Weights(ones, ones, torch.zeros_like(ones, dtype=torch.bool))

    def observe(self, scores: Scores, only: str | None = None) -> None:
        """There is no baseline to update."""
