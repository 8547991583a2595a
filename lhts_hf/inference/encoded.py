"""Prompts that are encoded once, for several samplers."""

import copy
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import Cache

from ..lm.decode_caches import is_plain
from ..lm.decode_rows import BatchDecoder, encode_opening
from ..lm.model_policy import Policy
from ..lm.model_prefix import Prompts, pad_left
from ..model import LHTSForCausalLM


def _keys(prompts: Prompts) -> list[tuple[int, ...]]:
    return [tuple(ids[mask == 1].tolist()) for ids, mask in zip(prompts.input_ids, prompts.attention_mask, strict=True)]


class EncodedPrompts:
    """An `Encoder` that keeps the base model's cache of a batch of prompts, and hands out copies of its rows.

    Where replies are short, reading the prompts is most of a sampler's work. Nothing is computed until it is asked for.
    """

    def __init__(self, model: LHTSForCausalLM, prompts: Sequence[list[int]]) -> None:
        self.model = model
        self.prompts = pad_left(list(prompts), model.config.start_token_id).at(torch.ones(len(prompts)))
        self.seconds_saved = 0.0  # what callers would have spent by themselves, less what was spent here
        self._seconds_each = 0.0

    @cached_property
    def _decoder(self) -> BatchDecoder:
        began = time.perf_counter()
        decoder = BatchDecoder(self.model.reference(), self.prompts)
        decoder.hidden.cpu()  # waits for the device
        seconds = time.perf_counter() - began
        self.seconds_saved -= seconds
        self._seconds_each = seconds / len(decoder.batch.input_ids)
        return decoder

    def __call__(self, policy: Policy, prompts: Prompts) -> Cache | None:
        width = prompts.input_ids.shape[1]
        held = self._decoder.cache if policy.prefix is None and width > 1 else None
        if held is None or not is_plain(held):
            return encode_opening(policy, prompts)
        places = {key: place for place, key in enumerate(_keys(self._decoder.batch))}
        rows = torch.tensor([places[key] for key in _keys(prompts)])
        cache = copy.copy(held)
        layers: list[Any] = [copy.copy(layer) for layer in held.layers]  # all hold keys and values, as it is plain
        cache.layers = layers
        for layer in layers:
            layer.keys = layer.keys[rows.to(layer.keys.device), :, -width:-1]
            layer.values = layer.values[rows.to(layer.values.device), :, -width:-1]
        self.seconds_saved += len(rows) * self._seconds_each
        return cache
