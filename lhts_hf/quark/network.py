"""A causal LM with a control token for each quantile, which takes the start token's place."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.chunked_loss import Distribution, chunked_loss
from ..lm.decoding import reference_body, sample_reference
from ..lm.frozen_linear import FrozenLinear
from ..lm.network import OutputHead, evaluation_mode, mask_if_padded
from ..lm.prefix import pad_left, positions_of
from .pool import Sample

_CHUNK_SIZE = 128


class ControlledModel(nn.Module):
    """`model` gains `count` tokens that begin near the start token, and that it never predicts."""

    def __init__(self, model: Any, reference: Any, start_token_id: int, count: int) -> None:
        super().__init__()
        self.size, self.start = model.get_input_embeddings().weight.shape[0], start_token_id
        model.resize_token_embeddings(self.size + count, mean_resizing=False)
        embeddings = model.get_input_embeddings().weight.data
        noise = torch.randn_like(embeddings[self.size :]) * embeddings[: self.size].std(0) / 2
        embeddings[self.size :] = embeddings[start_token_id] + noise
        self.model, self.best = model, self.size + count - 1
        vars(self)["reference"] = reference  # not a submodule, so that it is never trained or saved
        # The saved model starts from the likeliest quantile.
        model.config.bos_token_id = model.generation_config.bos_token_id = self.best
        model.generation_config.suppress_tokens = list(range(self.size, self.best + 1))

    def _head(self) -> OutputHead:
        whole = OutputHead.of(self.model)
        return OutputHead(
            whole.weight[: self.size], None if whole.bias is None else whole.bias[: self.size], whole.config
        )

    def _states(self, network: Any, firsts: list[int], samples: list[Sample]) -> tuple[Tensor, Tensor]:
        """The state that each sampled token is predicted from, and that token."""
        rows = [[self.start, *sample.prompt, *sample.tokens] for sample in samples]
        ids, mask, _ = pad_left(rows, self.start, network.device)
        positions, lengths = positions_of(mask), ids.new_tensor([len(sample.tokens) for sample in samples])
        ids = torch.where(positions == 0, ids.new_tensor(firsts)[:, None], ids)
        live = torch.arange(ids.shape[1] - 1, 0, -1, device=ids.device) <= lengths[:, None]
        inputs = {"attention_mask": mask_if_padded(mask[:, :-1]), "use_cache": False}
        hidden = reference_body(network)(ids[:, :-1], positions[:, :-1], **inputs).last_hidden_state
        return hidden[live], ids[:, 1:][live]

    def _reference_states(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        reference: Any = self.reference
        with evaluation_mode(reference.to(self.model.device)), FrozenLinear():
            return self._states(reference, [self.start] * len(samples), samples)

    @torch.no_grad()
    def explore(self, prompts: list[list[int]], uniforms: Tensor, ends: list[int], controlled: bool) -> list[Sample]:
        """Continue `prompts` from the likeliest quantile, or else from p, and score the samples under p."""
        device, reference = self.model.device, self.reference.to(self.model.device)
        network, head = (self.model, self._head()) if controlled else (reference, OutputHead.of(reference))
        first = self.best if controlled else self.start
        ids, mask, _ = pad_left([[first, *prompt] for prompt in prompts], first, device)
        with FrozenLinear():
            ones = torch.ones(len(prompts), device=device)
            drawn = sample_reference(network, head, (ids, mask), ones, uniforms.to(device), ends)
        parts = zip(prompts, drawn.tokens, drawn.live, strict=True)
        samples, log_probs = [Sample(p, row[live].tolist(), 0) for p, row, live in parts], drawn.log_probs[drawn.live]
        if controlled:
            head, (hidden, tokens) = OutputHead.of(reference), self._reference_states(samples)
            chunks = zip(hidden.split(_CHUNK_SIZE), tokens.split(_CHUNK_SIZE), strict=True)
            log_probs = -torch.cat([nn.functional.cross_entropy(head(h), t, reduction="none") for h, t in chunks])
        rewards = log_probs.split([len(sample.tokens) for sample in samples])
        return [sample._replace(reward=float(own.mean())) for sample, own in zip(samples, rewards, strict=True)]

    def forward(self, drawn: list[tuple[int, Sample]], kl_beta: float) -> Tensor:
        """The sum over sampled tokens of -log q(token | its quantile) + kl_beta * KL(p || q)."""
        samples, head = [sample for _, sample in drawn], self._head()
        hidden, tokens = self._states(self.model, [self.size + quantile for quantile, _ in drawn], samples)
        ones = torch.ones(len(tokens), device=tokens.device)
        teacher = Distribution(OutputHead.of(self.reference), self._reference_states(samples)[0], ones)
        parameters = [tensor for tensor in (head.weight, head.bias) if tensor is not None]
        settings: Any = {"teacher_weight": 0.0, "kl_beta": kl_beta, "chunk_size": _CHUNK_SIZE}
        return chunked_loss(Distribution(head, hidden, ones), teacher, parameters, tokens, ones, ones, **settings).total
