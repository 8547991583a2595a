"""The estimators: from the reference's scores to a weight on each token's log loss. See docs/method.md."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .statistics import Reduce, RunningMean, RunningRidge
from .weights import Segments, clipped_weights, discounted_sums, less_siblings, log_lookahead, suffix_sums

_INDICES = 1024
_MIN_COUNT = 32
_MAX_EXPONENT = 300.0  # exp of this still sums safely in float64
_MAX_LOG_RATIO = 40.0


@dataclass
class Scores:
    """What p says about a batch. Tensors are on the CPU and (rows, length), unless noted."""

    segments: Segments
    log_probs: Tensor  # log p(x)
    log_normalizers: Tensor  # log S
    log_proposal: Tensor  # log rho(x)
    temperatures: Tensor  # (rows,)
    length_costs: Tensor  # (rows,)
    bins: Tensor  # (rows,)
    hidden: Tensor  # (live tokens, width), on p's device: the state that each token was predicted from
    max_length: int | None = None  # the fixed cap on a segment's length, if the rows were sampled
    after_repeat: Tensor | None = None  # steps that may earn no more than the average step does
    divergences: Tensor | None = None  # KL(q || m), if the rows were sampled from q
    forks: Tensor | None = None  # equal, within a column, for the replies to one prompt that agreed until then

    @property
    def repeat_costs(self) -> Tensor:
        """What is taken off log S at each step, beyond the length cost."""
        if self.after_repeat is None:
            return torch.zeros_like(self.log_normalizers)
        return (self.log_normalizers - self.length_costs[:, None]).clamp(min=0) * self.after_repeat

    @property
    def rewards(self) -> Tensor:
        """What each step adds to the log of the target, beyond log m(x)."""
        return self.log_normalizers - self.length_costs[:, None] - self.repeat_costs

    def per_token(self, row_values: Tensor) -> Tensor:
        """Spread one value a row over the row's live tokens."""
        return row_values[:, None].expand_as(self.segments.live)[self.segments.live]


class Weights(NamedTuple):
    """Each is (live tokens,)."""

    log_loss: Tensor  # multiplies -log q(x)
    importance: Tensor  # the plain importance weight, for the effective sample size
    clipped: Tensor


class Estimator:
    teacher_weight: float  # multiplies CE(teacher, q)
    tempered_teacher: bool  # whether the teacher is m, not p
    reverse_kl = False  # whether the loss holds KL(q || teacher) once
    needs_scale = True  # whether the loss's size depends so much on T that each temperature's is normalised

    def __init__(self, horizon: int, clip: float, statistics: dict[str, RunningMean | RunningRidge]) -> None:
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


class PaperEstimator(Estimator):
    """Algorithm 1. The baseline is the running mean of the exponent at each index."""

    teacher_weight = 0.0
    tempered_teacher = False

    def __init__(self, horizon: int, clip: float) -> None:
        self.baselines = {name: RunningMean(1, _INDICES, _MIN_COUNT) for name in ("log_probs", "lengths")}
        super().__init__(horizon, clip, dict(self.baselines))

    def _sums(self, scores: Scores) -> tuple[dict[str, Tensor], Tensor]:
        live = scores.segments.live
        summands = {"log_probs": scores.log_probs, "lengths": live}
        sums = {name: suffix_sums(value, scores.segments, 0, self.horizon)[live] for name, value in summands.items()}
        return sums, scores.segments.index[live]

    def weights(self, scores: Scores) -> Weights:
        sums, index = self._sums(scores)
        excess = {
            name: sums[name] - mean.means(torch.zeros_like(index), index) for name, mean in self.baselines.items()
        }
        log_weights = (
            scores.per_token(1 / scores.temperatures - 1) * excess["log_probs"]
            - scores.per_token(scores.length_costs) * excess["lengths"]
            - suffix_sums(scores.repeat_costs, scores.segments, 1, self.horizon)[scores.segments.live]
        )
        weights = clipped_weights(log_weights, self.clip)
        return Weights(weights, weights, log_weights > self.clip)

    def observe(self, scores: Scores, only: str | None = None) -> None:
        sums, index = self._sums(scores)
        for name, mean in self.baselines.items():
            if only in (None, name):
                mean.observe(sums[name], torch.zeros_like(index), index)


class ControlVariateEstimator(Estimator):
    """Sums over the vocabulary where that is free, and samples only the lookahead.

    The baseline has two parts. A ridge regression predicts the log lookahead from p's state *before* the token. A
    log-mean-exp of what is left, for each temperature bin and index, then holds the mean weight near 1.
    """

    teacher_weight = 1.0
    tempered_teacher = True

    def __init__(self, horizon: int, clip: float, bins: int, width: int) -> None:
        self.from_prefix = RunningRidge(width)
        self.remainder = RunningMean(bins, _INDICES, _MIN_COUNT, decay=0.95)
        super().__init__(horizon, clip, {"from_prefix": self.from_prefix, "remainder": self.remainder})

    def _terms(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each live token: log r, the log lookahead, the size that it scales with, and the index."""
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
    """For samples of q itself: each token's weight is its advantage, and the loss climbs the tempered ELBO.

    A step's reward, log S - mu - KL(q || m), is known before its token is drawn. A ridge regression on p's state
    predicts the discounted rewards after it. That is both the baseline and the stand-in for the far future.
    """

    teacher_weight = 0.0
    tempered_teacher = True
    reverse_kl = True
    needs_scale = False  # an ELBO is in nats at every T

    TRACE = 0.9  # lambda: how far an advantage follows the sampled rewards before it trusts the prediction

    def __init__(self, horizon: int, max_length: int, width: int) -> None:
        self.is_exact = horizon >= max_length and horizon > 1
        self.discount = 1.0 if self.is_exact else 1 - 1 / horizon
        self.max_length = max_length
        self.future = RunningRidge(width + 1, decay=0.98)
        super().__init__(horizon, torch.inf, {"future": self.future})

    def _terms(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each live token: the regression's features and factor, its prediction, and the advantage."""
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
            advantages = less_siblings(advantages, (scores.forks * live.shape[1] + torch.arange(live.shape[1]))[live])
        return Weights(advantages, torch.ones_like(advantages), torch.zeros_like(advantages, dtype=torch.bool))

    def observe(self, scores: Scores, only: str | None = None) -> None:
        features, factors, future, advantages = self._terms(scores)
        self.future.observe(features, factors, future + advantages)


class PoolEstimator(Estimator):
    """For pools of particles: plain log loss. Each reply's weight in its pool is the share that its row counts for."""

    teacher_weight = 0.0
    tempered_teacher = True
    needs_scale = False

    def __init__(self) -> None:
        super().__init__(1, torch.inf, {})

    def weights(self, scores: Scores) -> Weights:
        ones = torch.ones(int(scores.segments.live.sum()))
        return Weights(ones, ones, torch.zeros_like(ones, dtype=torch.bool))

    def observe(self, scores: Scores, only: str | None = None) -> None:
        """There is no baseline to update."""
