"""One model against its myopic baselines. docs/evaluation.md describes the result."""

from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ..lm.length import CALIBRATION_SAMPLES, calibrate_length_costs, length_costs
from ..lm.prefix import pad_left
from ..model import LHTSForCausalLM
from .intervals import by_prompt, jackknife, mean
from .options import EvaluationOptions
from .samplers import Draws, Experiment, Sampler
from .summaries import excess_repetition, text_figures

_SHOWN_PROMPTS = 6


def length_cost(model: LHTSForCausalLM, prompts: list[list[int]], temperature: float) -> float:
    calibrate_length_costs(model, pad_left(prompts[:CALIBRATION_SAMPLES], model.config.start_token_id, model.device))
    return float(length_costs(model.config, torch.tensor([temperature])))


class Comparison:
    def __init__(self, model: LHTSForCausalLM, tokenizer: Any, prompts: list[list[int]], options: EvaluationOptions):
        if len(prompts) < 2:
            raise ValueError("An interval needs at least 2 prompts. Give more.")
        self.model, self.tokenizer, self.prompts = model, tokenizer, prompts
        self.options: Any = options
        ends = [] if options.ignore_eos else model.end_token_ids
        self.experiment = Experiment(model, prompts, options.max_new_tokens, ends, options.batch_size, options.seed)
        self.trained = model.config.kind != "untrained" or not model.config.myopic_skip
        self.draws: dict[Sampler, Draws] = {}

    def _lhts(self, temperature: float, myopic_temperature: float = 1.0) -> Sampler:
        """The model's sampler. Untrained, that is p at a myopic temperature, which need not be drawn twice."""
        if self.trained:
            return Sampler(temperature, myopic_temperature)
        return Sampler(None, round(temperature * myopic_temperature, 6))

    def run(self, description: str = "Evaluating") -> dict[str, Any]:
        options, count = self.options, len(self.prompts)
        myopic = [Sampler(None, value) for value in sorted({*options.myopic_temperatures, *options.temperatures})]
        nucleus = [Sampler(top_p=value) for value in options.top_p if value < 1]
        grid = [(T, t) for T in options.temperatures for t in sorted({*options.heat_map_temperatures, 1.0})]
        plan = dict.fromkeys([*nucleus, *(self._lhts(*cell) for cell in grid)], 1)
        plan |= dict.fromkeys([*myopic, *map(self._lhts, options.temperatures)], options.samples_per_prompt)
        particles = (options.bound_particles + (options.num_particles or 0)) * len(options.temperatures)
        with tqdm(total=count * (sum(plan.values()) + particles), desc=description, unit="output") as progress:
            self.experiment.on_progress = progress.update
            self.draws = {sampler: self.experiment.draw(sampler, copies) for sampler, copies in plan.items()}
            temperatures = [self._at(value, myopic) for value in options.temperatures]

        def point(sampler: Sampler, **setting: float) -> dict[str, Any]:
            return {**setting, **text_figures(self.draws[sampler], count)}

        return {
            "trained_temperatures": self.model.config.trained_temperatures,
            "horizon": self.model.config.horizon,
            "length_policy": self.model.config.length_policy,
            "num_prompts": count,
            "prompts": self._texts(prompt[1:] for prompt in self.prompts[:_SHOWN_PROMPTS]),
            "temperatures": temperatures,
            "myopic_sweep": [point(sampler, myopic_temperature=sampler.myopic_temperature) for sampler in myopic],
            "top_p_sweep": [point(sampler, top_p=sampler.top_p) for sampler in nucleus],
            "heat_map": [point(self._lhts(T, t), long_horizon_temperature=T, myopic_temperature=t) for T, t in grid],
        }

    def _texts(self, rows: Any) -> list[str]:
        return [self.tokenizer.decode(row) if self.tokenizer else " ".join(map(str, row)) for row in rows]

    def _at(self, temperature: float, myopic: list[Sampler]) -> dict[str, Any]:
        """Everything for one target. The baseline is picked on these same draws, which can only flatter it."""
        count, cost = len(self.prompts), length_cost(self.model, self.prompts, temperature)

        def elbo(draws: Draws) -> np.ndarray:
            return by_prompt(draws.elbo(temperature, cost), count)

        best = max(myopic, key=lambda sampler: elbo(self.draws[sampler]).mean())
        rows = {f"myopic {best.myopic_temperature:g}": self.draws[best], "model": self.draws[self._lhts(temperature)]}
        for size, name in ((self.options.bound_particles, "myopic"), (self.options.num_particles, "model")):
            if size:
                rows[f"{name}, {size} particles"] = self.experiment.draw_particles(temperature, size, name == "myopic")
        baseline = elbo(self.draws[best])
        bound = max((elbo(draws) for draws in rows.values()), key=np.mean) if len(rows) > 2 else None
        gap = None if bound is None else mean(bound - baseline)
        samplers, sweep = [], [self.draws[sampler] for sampler in myopic]
        for name, draws in rows.items():
            closed = None
            if bound is not None and gap is not None and gap["low"] > 0:  # a share of a gap near 0 means nothing
                closed = jackknife(lambda own, low, high: (own - low) / (high - low), elbo(draws), baseline, bound)
            samplers.append(
                {
                    "name": name,
                    "elbo": mean(elbo(draws)),
                    "gain": mean(elbo(draws) - baseline),
                    "gap_closed": closed,
                    **text_figures(draws, count),
                    **{f"excess_repetition_{n}": excess_repetition(draws, sweep, count, n) for n in (1, 4)},
                    "samples": self._texts(draws.tokens[:: len(draws.tokens) // count][:_SHOWN_PROMPTS]),
                }
            )
        return {
            "long_horizon_temperature": temperature,
            "length_cost": cost,
            "best_myopic_temperature": best.myopic_temperature,
            "log_z_bound": None if bound is None else mean(bound),
            "samplers": samplers,
        }
