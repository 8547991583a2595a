"""The LHTS loss on a batch, with the streaming state that it needs."""

import torch
from torch import Tensor

from ..core.chunked_loss import Distribution, TokenLosses, chunked_loss
from ..core.estimators import (
    ControlVariateEstimator,
    Estimator,
    PaperEstimator,
    PolicyGradientEstimator,
    PoolEstimator,
    Scores,
    Weights,
)
from ..core.statistics import Reduce, RunningMean
from ..lm.model_policy import Policy
from .batches import Batch, BatchMaker
from .options import LHTSOptions

_SCALE_FLOOR = 0.1
_WARM_UP_BATCHES = 64  # bounds the memory of the warm-up under heavy gradient accumulation


class Objective:
    """With `normalize`, each temperature's loss is divided by its running scale, if there are several."""

    def __init__(self, options: LHTSOptions, batches: BatchMaker, normalize: bool) -> None:
        self.options = options
        self.batches = batches
        self.warm = False
        bins = len(batches.schedule.centers)
        horizon = options.horizon
        width = batches.model.reference().network.get_output_embeddings().weight.shape[1]
        self.estimator: Estimator
        if batches.source.pooled:
            self.estimator = PoolEstimator()
        elif batches.source.on_policy:
            self.estimator = PolicyGradientEstimator(horizon, batches.max_new_tokens, width)
        elif options.estimator == "paper":
            self.estimator = PaperEstimator(horizon, options.log_weight_clip)
        else:
            self.estimator = ControlVariateEstimator(horizon, options.log_weight_clip, bins, width)
        self.scale = RunningMean(bins)
        self.normalize = normalize and bins > 1 and self.estimator.needs_scale
        self.statistics = {**self.estimator.statistics, "scale": self.scale}

    def warm_up(self, batches: list[Batch], reduce: Reduce) -> Tensor:
        """Start every temperature's baseline and scale from `batches`. Returns p's hidden states for them."""
        self.warm = True
        if self.batches.source.pooled:  # pools have no baseline
            return torch.cat([self.batches.hidden(batch) for batch in batches[:_WARM_UP_BATCHES]])
        scored = []
        hidden = []
        for batch in batches[:_WARM_UP_BATCHES]:
            at_bins, entropies = self.batches.scores_at_each_bin(batch)
            for scores, entropy in zip(at_bins, entropies, strict=True):
                size = entropy if self.estimator.tempered_teacher else -scores.log_probs[scores.segments.live]
                self.scale.observe(size, scores.per_token(scores.bins))
            scored += at_bins
            hidden.append(at_bins[0].hidden)
        copies = len(self.batches.schedule.centers)  # each token was seen at every temperature, and counts once
        self.estimator.warm_up(scored, lambda sums: reduce(sums) / copies)
        self.scale.commit(lambda sums: reduce(sums) / copies)
        return torch.cat(hidden)

    def loss(self, policy: Policy, batch: Batch, scores: Scores, weights: Weights) -> TokenLosses:
        """The summed loss. This must run inside `model.forward`."""
        hidden, states = batch.hidden_states(policy)
        if self.batches.model.config.kind == "adapter":
            head = self.batches.reference().head
        else:
            # FSDP gathers and reduces the output layer's weights only around a call of that layer.
            hidden = hidden + policy.network.get_output_embeddings()(hidden[:0]).sum()
            head = policy.head
        # Tokens that share a state share its temperature and p's state too, so any one of them can give those.
        readers = states.new_zeros(len(hidden)).scatter_reduce_(0, states, torch.arange(len(states)), "amax")
        temperatures = scores.per_token(scores.temperatures)[readers].to(hidden.device)
        teacher = None
        if self.options.kl_beta or not self.batches.source.pooled:
            sharpening = 1 / temperatures if self.estimator.tempered_teacher else torch.ones_like(temperatures)
            teacher = Distribution(self.batches.logits, scores.hidden[readers], sharpening)
        scale = batch.token_shares
        if self.normalize:
            scale = scale / self.scale.means(scores.per_token(scores.bins), default=1).clamp(min=_SCALE_FLOOR)
        return chunked_loss(
            Distribution(head, hidden, policy.logit_scale(temperatures)),
            teacher,
            head.parameters,
            batch.targets,
            weights.log_loss.to(temperatures),
            scale.to(temperatures),
            teacher_weight=self.estimator.teacher_weight,
            kl_beta=self.options.kl_beta,
            chunk_size=self.options.chunk_size,
            reverse_kl=self.estimator.reverse_kl,
            states=states,
        )

    def observe(self, scores: Scores, losses: TokenLosses) -> None:
        self.estimator.observe(scores)
        size = losses.cross_entropy if self.estimator.tempered_teacher else losses.loss
        self.scale.observe(size.cpu(), scores.per_token(scores.bins))

    def commit(self, reduce: Reduce) -> None:
        for statistic in self.statistics.values():
            statistic.commit(reduce)

    def state_dict(self) -> dict[str, Tensor]:
        parts = self.statistics.items()
        return {f"{name}.{key}": value.cpu() for name, part in parts for key, value in part.state.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, part in self.statistics.items():
            part.state = {key: state[f"{name}.{key}"].clone() for key in part.state}
        self.warm = True
