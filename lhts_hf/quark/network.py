"""A causal LM with a control token for each quantile, which takes the start token's place."""

import torch
from torch import Tensor, nn

from ..backends.torch.scoring import reply_log_probs
from ..backends.torch.traces import sample_completions
from ..core.chunked_loss import Distribution, chunked_loss
from ..model.network import Network, OutputHead, evaluation_mode
from ..model.policy import Policy
from ..model.prefix import pad_left, positions_of
from .pool import QuarkSample

_CHUNK_SIZE = 128


class ControlledModel(nn.Module):
    """A causal LM with `count` control tokens added. They begin near the start token, and are never predicted."""

    reference: Network

    def __init__(self, model: Network, reference: Network, start_token_id: int, count: int) -> None:
        super().__init__()
        self.size = model.get_input_embeddings().weight.shape[0]
        self.start = start_token_id
        self.best = self.size + count - 1
        model.resize_token_embeddings(self.size + count, mean_resizing=False)
        embeddings = model.get_input_embeddings().weight.data
        noise = torch.randn_like(embeddings[self.size :]) * embeddings[: self.size].std(0) / 2
        embeddings[self.size :] = embeddings[start_token_id] + noise
        self.model = model
        vars(self)["reference"] = reference  # not a submodule, so that it is never trained or saved
        # The saved model starts from the likeliest quantile.
        model.config.bos_token_id = model.generation_config.bos_token_id = self.best
        model.generation_config.suppress_tokens = list(range(self.size, self.best + 1))

    def _policies(self) -> tuple[Policy, Policy]:
        """Return p, and the trained model with no logits for its control tokens."""
        own = Policy(self.model)
        weight, *bias = (part[: self.size] for part in own.head.parameters)
        own.head = OutputHead(weight, bias[0] if bias else None, own.head.finish)
        return Policy(nn.Module.to(self.reference, self.model.device)), own

    def _states(self, policy: Policy, firsts: list[int], samples: list[QuarkSample]) -> tuple[Tensor, Tensor]:
        """Return the state that each sampled token is predicted from, and that token. Row i begins with `firsts[i]`."""
        rows = [[self.start, *sample.prompt, *sample.tokens] for sample in samples]
        ids, mask, _ = pad_left(rows, self.start, policy.device)
        ids = torch.where(positions_of(mask) == 0, ids.new_tensor(firsts)[:, None], ids)
        lengths = ids.new_tensor([len(sample.tokens) for sample in samples])
        live = torch.arange(ids.shape[1] - 1, 0, -1, device=ids.device) <= lengths[:, None]
        return policy.hidden_states(ids[:, :-1], mask[:, :-1], torch.ones(len(ids)))[live], ids[:, 1:][live]

    def _reference_states(self, reference: Policy, samples: list[QuarkSample]) -> tuple[Tensor, Tensor]:
        with evaluation_mode(reference.network), reference.fast_products():
            return self._states(reference, [self.start] * len(samples), samples)

    @torch.no_grad()
    def explore(
        self, prompts: list[list[int]], uniforms: Tensor, ends: list[int], controlled: bool
    ) -> list[QuarkSample]:
        """Continue `prompts` from the likeliest quantile, or else from p, and score the samples under p."""
        reference, own = self._policies()
        first = self.best if controlled else self.start
        rows = pad_left([[first, *prompt] for prompt in prompts], first).at(torch.ones(len(prompts)))
        drawn = sample_completions(own if controlled else reference, rows, uniforms, ends)
        parts = zip(prompts, drawn.tokens, drawn.live, strict=True)
        samples = [QuarkSample(prompt, row[live].tolist(), 0) for prompt, row, live in parts]
        if controlled:
            started = [[self.start, *prompt] for prompt in prompts]
            totals = reply_log_probs(reference, started, [sample.tokens for sample in samples])
        else:
            totals = drawn.log_probs.sum(1).tolist()
        pairs = zip(samples, totals, strict=True)
        return [sample._replace(reward=total / len(sample.tokens)) for sample, total in pairs]

    def forward(self, drawn: list[tuple[int, QuarkSample]], kl_beta: float) -> Tensor:
        """Return the sum over sampled tokens of -log q(token | its quantile) + kl_beta * KL(p || q)."""
        reference, own = self._policies()
        samples = [sample for _, sample in drawn]
        hidden, tokens = self._states(own, [self.size + quantile for quantile, _ in drawn], samples)
        ones = torch.ones(len(tokens), device=tokens.device)
        student = Distribution(own.head, hidden, ones)
        teacher = Distribution(reference.head, self._reference_states(reference, samples)[0], ones)
        rest = (own.head.parameters, tokens, ones, ones)
        return chunked_loss(student, teacher, *rest, teacher_weight=0.0, kl_beta=kl_beta, chunk_size=_CHUNK_SIZE).total
