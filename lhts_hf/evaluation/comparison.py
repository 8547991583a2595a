"""One model against its myopic baselines. docs/evaluation.md describes the result."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..model import LHTSForCausalLM
from .intervals import by_prompt, jackknife, mean
from .options import EvaluationOptions
from .samples import ParticleSampler, Sampler, Samples
from .sampling import Engine
from .summaries import excess_repetition, text_figures

_SHOWN_PROMPTS = 6


class Comparison:
    def __init__(
        self,
        model: LHTSForCausalLM,
        tokenizer: PreTrainedTokenizerBase | None,
        prompts: list[list[int]],
        options: EvaluationOptions,
    ) -> None:
        if len(prompts) < 2:
            raise ValueError("An interval needs at least 2 prompts. Give more.")
        self.config = model.config
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.options = options
        ends = [] if options.ignore_eos else model.end_token_ids
        self.engine = Engine(model, options.max_new_tokens, ends, options.batch_size, options.seed)
        self.samples: dict[Sampler, Samples] = {}

    def _own_sampler(self, temperature: float, myopic_temperature: float = 1.0) -> Sampler:
        """The model's sampler. Untrained, that is p at a myopic temperature, which need not be drawn twice."""
        if self.config.kind == "untrained" and self.config.myopic_skip:
            return Sampler(None, round(temperature * myopic_temperature, 6))
        return Sampler(temperature, myopic_temperature)

    def run(self, description: str = "Evaluating") -> dict[str, Any]:
        options = self.options
        targets = options.temperatures or []
        sweep = sorted({*(options.myopic_temperatures or []), *targets})
        top_p = [value for value in options.top_p or [] if value < 1]
        grid = [(T, t) for T in targets for t in sorted({*(options.heat_map_temperatures or []), 1.0})]
        copies = dict.fromkeys([*(Sampler(top_p=p) for p in top_p), *(self._own_sampler(*cell) for cell in grid)], 1)
        for sampler in (*(Sampler(None, t) for t in sweep), *map(self._own_sampler, targets)):
            copies[sampler] = options.samples_per_prompt
        particles = (options.bound_particles + (options.num_particles or 0)) * len(targets)
        with tqdm(total=len(self.prompts) * (sum(copies.values()) + particles), desc=description, unit="output") as bar:
            self.engine.on_progress = bar.update
            self.samples = {sampler: self.engine.sample(self.prompts, sampler, n) for sampler, n in copies.items()}
            temperatures = [self._at(value, sweep) for value in targets]

        def point(sampler: Sampler, **setting: float) -> dict[str, object]:
            return {**setting, **text_figures(self.samples[sampler], len(self.prompts))}

        return {
            "trained_temperatures": self.config.trained_temperatures,
            "horizon": self.config.horizon,
            "length_policy": "exact" if self.config.length_policy == "exact" else "neutral",
            "num_prompts": len(self.prompts),
            "prompts": self._texts(prompt[len(self.config.start_tokens) :] for prompt in self.prompts[:_SHOWN_PROMPTS]),
            "temperatures": temperatures,
            "myopic_sweep": [point(Sampler(None, t), myopic_temperature=t) for t in sweep],
            "top_p_sweep": [point(Sampler(top_p=p), top_p=p) for p in top_p],
            "heat_map": [
                point(self._own_sampler(T, t), long_horizon_temperature=T, myopic_temperature=t) for T, t in grid
            ],
        }

    def _texts(self, rows: Iterable[list[int]]) -> list[str]:
        return [str(self.tokenizer.decode(row)) if self.tokenizer else " ".join(map(str, row)) for row in rows]

    def _at(self, temperature: float, sweep: list[float]) -> dict[str, object]:
        """Everything for one target. The baseline is picked on these same samples, which can only flatter it."""
        count = len(self.prompts)
        cost = self.engine.elbo_length_cost(self.prompts, temperature)

        def elbo(samples: Samples) -> np.ndarray:
            return by_prompt(samples.elbo(temperature, cost), count)

        myopic = {value: self.samples[Sampler(None, value)] for value in sweep}
        best = max(myopic, key=lambda value: elbo(myopic[value]).mean())
        rows = {f"myopic {best:g}": myopic[best], "model": self.samples[self._own_sampler(temperature)]}
        for size, name in ((self.options.bound_particles, "myopic"), (self.options.num_particles, "model")):
            if size:
                sampler = ParticleSampler(temperature, size, cost, steered=name == "model")
                rows[f"{name}, {size} particles"] = self.engine.sample(self.prompts, sampler)
        baseline = elbo(myopic[best])
        bound = max(map(elbo, rows.values()), key=np.mean) if len(rows) > 2 else None
        gap = None if bound is None else mean(bound - baseline)
        samplers = []
        for name, samples in rows.items():
            closed = None
            if bound is not None and gap is not None and gap["low"] > 0:  # a share of a gap near 0 means nothing
                closed = jackknife(lambda own, low, high: (own - low) / (high - low), elbo(samples), baseline, bound)
            excess = {
                f"excess_repetition_{n}": excess_repetition(samples, [*myopic.values()], count, n) for n in (1, 4)
            }
            samplers.append(
                {
                    "name": name,
                    "elbo": mean(elbo(samples)),
                    "gain": mean(elbo(samples) - baseline),
                    "gap_closed": closed,
                    **text_figures(samples, count),
                    **excess,
                    "samples": self._texts(samples.tokens[:: len(samples.tokens) // count][:_SHOWN_PROMPTS]),
                }
            )
        return {
            "long_horizon_temperature": temperature,
            "length_cost": cost,
            "best_myopic_temperature": best,
            "log_z_bound": None if bound is None else mean(bound),
            "samplers": samplers,
        }
