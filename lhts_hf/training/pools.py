"""Pools of particles to train on: read from the data, or made as they are needed and kept for later."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor

from ..data.tokenizing import IGNORED, TEMPERATURE, Row
from ..files import writing_into
from ..lm.decode_loop import decode
from ..lm.decode_pools import NO_TOKEN
from ..lm.model_policy import Policy
from ..lm.model_prefix import Prompts, check_context
from ..lm.particles_length import length_costs
from ..lm.particles_method import DistinctParticles, Particles
from ..model import LHTSForCausalLM
from .pool_files import FORMAT_VERSION, POOL, PoolSettings, StoredPool, is_pool

COPY = "pool_copy"  # a column: how many earlier rows have the same prompt. Each of them gets a pool of its own.
POOL_COLUMNS = (POOL, COPY)
FOLDER = "_pools"  # pushes to the Hub leave out names that begin with an underscore


def pool_settings(data: Any) -> PoolSettings | None:
    """The settings of a data set's first pool, or None if it is not a data set of pools."""
    first = None if data is None or isinstance(data, dict | str) else next(iter(data), None)
    if not isinstance(first, Mapping) or not is_pool(first.get(POOL)):
        return None
    return StoredPool.loads(first[POOL], "Row 1").settings


def pool_rows(data: Iterable[Row], model: LHTSForCausalLM, vocabulary: str | None) -> datasets.Dataset:
    """Each pool of a data set as a row with its prompt and temperature, once it is found to suit `model`."""
    size = model.get_input_embeddings().weight.shape[0]
    rows = []
    targets = set()
    for number, row in enumerate(data, 1):
        pool = StoredPool.loads(row.get(POOL), f"Row {number}")
        made = pool.settings
        is_foreign = None not in (vocabulary, made.vocabulary) and vocabulary != made.vocabulary
        if is_foreign or max(map(max, (pool.prompt, *pool.replies))) >= size:
            raise ValueError(
                f"Row {number}: this pool holds the tokens of {made.model or 'another model'}, whose vocabulary is not "
                "this model's. Train that model, or make the pools again with this one."
            )
        targets.add((made.length_policy, made.neutral_repeats))
        if len(targets) > 1:
            raise ValueError(
                f"Row {number}: this pool has another `length_policy` or `neutral_repeats` than those before it, and "
                "so another target. Train on one kind at a time."
            )
        longest = len(pool.prompt) + max(map(len, pool.replies))
        check_context(longest, model.config.context_length, f"Remove the pool in row {number}.")
        prompt = {"input_ids": pool.prompt, "labels": [IGNORED] * len(pool.prompt)}
        rows.append({**prompt, TEMPERATURE: made.long_horizon_temperature, POOL: row[POOL]})
    return datasets.Dataset.from_list(rows)


def number_copies(rows: Any, wanted: bool) -> Any:
    """Tokenized prompts with the column `COPY` if it is `wanted`, else without. In a stream, equal prompts share a pool."""
    if not isinstance(rows, datasets.Dataset) or POOL in rows.column_names:
        return rows
    if COPY in rows.column_names:
        return rows if wanted else rows.remove_columns(COPY)
    if not wanted:
        return rows
    seen: Counter[int] = Counter()
    copies = []
    for prompt in rows["input_ids"]:
        name = hash(tuple(prompt))
        copies.append(seen[name])
        seen[name] += 1
    return rows.add_column(COPY, copies)


@dataclass
class CollatorWithPools:
    """Carries the columns that are about pools past a collator that knows only tokens."""

    collator: Callable[..., Mapping[str, Any]]

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        plain = [{name: value for name, value in row.items() if name not in POOL_COLUMNS} for row in rows]
        carried = {name: [row[name] for row in rows] for name in POOL_COLUMNS if name in rows[0]}
        return {**self.collator(plain), **carried}


@dataclass
class _SeededParticles(DistinctParticles):
    streams: Sequence[np.random.Generator] = ()

    def _uniforms(self, state: Particles) -> Tensor:
        return torch.tensor([stream.random() for stream in self.streams], dtype=torch.float64)


def _token_lists(prompts: Prompts) -> list[list[int]]:
    return [row[kept == 1].tolist() for row, kept in zip(prompts.input_ids, prompts.attention_mask, strict=True)]


@dataclass
class PoolMaker:
    """Runs particles. With a `folder` they run on p alone, and each pool is made once. Otherwise q_T steers them."""

    model: LHTSForCausalLM
    settings: PoolSettings  # each pool has its own temperature in place of this one
    folder: Path | None
    precision: str

    def pools(self, p: Policy, prompts: Prompts, seeds: Sequence[int]) -> list[StoredPool]:
        """A pool for each prompt, which depends on the prompt's own seed and not on the others."""
        if self.folder is None:
            return self._run(p, self.model.policy(), prompts, seeds)
        paths = [self.folder / name for name in self._names(prompts, seeds)]
        found = {}
        for path in paths:
            with suppress(OSError, ValueError):  # a damaged pool is made again
                found[path] = StoredPool.loads(path.read_bytes(), str(path))
        if missing := [index for index, path in enumerate(paths) if path not in found]:
            made = self._run(p, None, prompts.take(torch.tensor(missing)), [seeds[index] for index in missing])
            with writing_into(self.folder) as scratch:
                for index, pool in zip(missing, made, strict=True):
                    (scratch / paths[index].name).write_text(pool.dumps(), encoding="utf-8")
                    found[paths[index]] = pool
        return [found[path] for path in paths]

    def _names(self, prompts: Prompts, seeds: Sequence[int]) -> list[str]:
        """File names that change with anything that would change the pool."""
        config = self.model.config
        shared = [FORMAT_VERSION, asdict(self.settings), config.base_model_checksums, config.length_costs]
        shared += [self.model.end_token_ids, self.precision]
        own = zip(_token_lists(prompts), prompts.temperatures.tolist(), seeds, strict=True)
        return [f"{hashlib.sha256(json.dumps([shared, part]).encode()).hexdigest()[:32]}.json" for part in own]

    def _run(self, p: Policy, q: Policy | None, prompts: Prompts, seeds: Sequence[int]) -> list[StoredPool]:
        settings = self.settings
        costs = None if settings.length_policy == "stepwise" else length_costs(self.model.config, prompts.temperatures)
        method = _SeededParticles(
            settings.num_particles,
            settings.max_new_tokens,
            self.model.end_token_ids,
            costs,
            settings.neutral_repeats,
            steered=q is not None,
            run_on=True,
            streams=[np.random.default_rng(seed) for seed in seeds],
        )
        ended = method.result(decode(method, prompts, p, q))[0]
        pools = []
        for index, prompt in enumerate(_token_lists(prompts)):
            weights = ended.log_weights[index].exp()
            replies = [row[row != NO_TOKEN].tolist() for row in ended.tokens[index, weights > 0]]
            own = replace(settings, long_horizon_temperature=round(float(prompts.temperatures[index]), 6))
            pools.append(StoredPool(own, prompt, replies, weights[weights > 0].tolist()))
        return pools
