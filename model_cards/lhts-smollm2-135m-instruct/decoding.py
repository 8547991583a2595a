"""Decoding step by step from hidden states, for the trainer's samples, particles and evaluation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .network import OutputHead, call_with_positions, evaluation_mode, mask_if_padded
from .prefix import positions_of

_WORTH_SHARING = 16  # tokens


def reference_body(language_model: Any) -> Callable[..., Any]:
    """The body of p, with the signature that `Decoder` calls."""

    def body(input_ids: Tensor, position_ids: Tensor, temperatures: Tensor | None = None, **inputs: Any) -> Any:
        return call_with_positions(language_model.base_model, position_ids, input_ids=input_ids, **inputs)

    return body


class Decoder:
    """The cache and the newest hidden state of a batch of left-padded rows.

    Equal prompts are encoded once, and so is an opening that all have, such as a system prompt or worked examples.
    """

    cache: Any

    def __init__(self, body: Callable[..., Any], input_ids: Tensor, mask: Tensor, temperatures: Tensor) -> None:
        keys = torch.cat([input_ids, mask, temperatures.float().contiguous().view(torch.int32)[:, None]], 1)
        distinct, rows = keys.unique(dim=0, return_inverse=True)
        first = rows.new_empty(len(distinct)).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
        self.body, self.cache = body, None
        known = self._share_opening(input_ids[first], mask[first], temperatures[first])
        self.mask, self.temperatures = mask[first], temperatures[first]
        self._feed(input_ids[first, known:])
        self.select(rows)

    def _share_opening(self, input_ids: Tensor, mask: Tensor, temperatures: Tensor) -> int:
        """Fill the cache's first columns from one pass for each temperature, if that pays. Returns how many."""
        settings, owners = temperatures.unique(return_inverse=True)
        pads = (mask == 0).sum(1, keepdim=True)
        columns = torch.arange(mask.shape[1] - int(pads.max()) - 1, device=mask.device)  # a token is left to feed
        openings = input_ids.gather(1, pads + columns)
        shared = int((openings == openings[0]).all(0).cumprod(0).sum())
        if shared < _WORTH_SHARING or len(settings) == len(mask) or (mask.diff(dim=1) < 0).any():
            return 0
        self.mask, self.temperatures = mask.new_ones(len(settings), shared), settings
        self._feed(openings[:1, :shared].expand(len(settings), -1))
        if any(type(layer) is not DynamicLayer for layer in self.cache.layers):  # such as a sliding window
            self.cache = None
            return 0
        places = (columns[:shared] - pads).clamp(min=0)  # each row's copy begins after its padding
        for layer in self.cache.layers:
            layer.keys, layer.values = (
                part[owners[:, None], :, places].transpose(1, 2) for part in (layer.keys, layer.values)
            )
        return shared

    def _feed(self, input_ids: Tensor) -> None:
        output = self.body(
            input_ids,
            positions_of(self.mask)[:, -input_ids.shape[1] :],
            self.temperatures,
            attention_mask=mask_if_padded(self.mask),
            cache=self.cache,
            use_cache=True,
        )
        self.cache, self.hidden = output.cache, output.last_hidden_state[:, -1]

    def advance(self, tokens: Tensor) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        self._feed(tokens[:, None])

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. A row may be named many times."""
        self.cache.reorder_cache(rows)
        self.mask, self.temperatures, self.hidden = self.mask[rows], self.temperatures[rows], self.hidden[rows]


def temper(log_probs: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """From log p over the vocabulary, (tokens, vocabulary): log m, and log S, (tokens,)."""
    powered = log_probs / temperatures[:, None]
    log_myopic = powered.log_softmax(-1)
    return log_myopic, powered.amax(-1) - log_myopic.amax(-1)


def pick(values: Tensor, tokens: Tensor) -> Tensor:
    return values.gather(-1, tokens[..., None]).squeeze(-1)


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Invert each row's distribution function at `uniforms`, (rows, draws) in [0, 1).

    Unlike `torch.multinomial` this needs one random number for a token, not one for each entry of the vocabulary.
    """
    cumulative = probabilities.cumsum(-1)
    total = cumulative[:, -1:]
    levels = torch.minimum(uniforms.to(total) * total, torch.nextafter(total, torch.zeros_like(total)))
    return torch.searchsorted(cumulative, levels, right=True).clamp(max=cumulative.shape[1] - 1)


def is_end(tokens: Tensor, end_token_ids: Sequence[int]) -> Tensor:
    return torch.isin(tokens, torch.tensor(list(end_token_ids), dtype=tokens.dtype, device=tokens.device))


class Samples(NamedTuple):
    """Completions drawn from p, with all that p computed on the way. Each is (rows, steps, ...), 0 where not live."""

    tokens: Tensor
    live: Tensor
    hidden: Tensor
    log_probs: Tensor  # log p(token)
    log_normalizers: Tensor  # log S at the row's temperature


def sample_reference(
    language_model: Any,
    head: OutputHead,
    prompts: tuple[Tensor, Tensor],
    temperatures: Tensor,
    uniforms: Tensor,
    end_token_ids: Sequence[int],
    myopic: bool = True,
) -> Samples:
    """Continue `prompts` (ids and mask) from m, or from p, for up to one token for each column of `uniforms`."""
    rows = torch.arange(len(uniforms), device=uniforms.device)
    steps = []
    with evaluation_mode(language_model):
        decoder = Decoder(reference_body(language_model), *prompts, torch.ones_like(temperatures))
        for step in range(uniforms.shape[1]):
            log_probs = head(decoder.hidden).log_softmax(-1)
            log_myopic, log_normalizers = temper(log_probs, temperatures[rows])
            tokens = draw(log_myopic.exp_() if myopic else log_probs.exp(), uniforms[rows, step, None])[:, 0]
            going = ~is_end(tokens, end_token_ids)
            parts = (tokens, torch.ones_like(going), decoder.hidden, pick(log_probs, tokens), log_normalizers)
            steps.append([part.new_zeros(len(uniforms), *part.shape[1:]).index_copy_(0, rows, part) for part in parts])
            if step + 1 == uniforms.shape[1] or not going.any():
                break
            if not going.all():
                rows, tokens = rows[going], tokens[going]
                decoder.select(going.nonzero()[:, 0])
            decoder.advance(tokens)
    return Samples(*(torch.stack(part, 1) for part in zip(*steps, strict=True)))
