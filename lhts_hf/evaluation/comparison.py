"""Comparing one model with its myopic baselines. docs/evaluation.md describes the result."""

import logging
import sys
from collections.abc import Iterable, Sequence

import numpy as np
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..core.intervals import by_prompt, jackknife, mean
from ..data.columns import Row
from ..data.tokenizing import RowTokenizer
from ..hf.modeling import LHTSForCausalLM
from ..model.prefix import check_context
from ..sampling.params import SamplingParams
from ..training.options import Unset
from ..training.short_strings import string_length
from .elbo import ElboSampler, ScoredSamples, prompts_from_model
from .options import EvaluationOptions
from .results import ModelResult, SamplerResult, SweepPoint, TargetResult, TextFigures
from .summaries import excess_repetition, text_figures

logger = logging.getLogger(__name__)

_SHOWN_PROMPTS = 6


def _myopic(temperature: float = 1.0, top_p: float = 1.0) -> SamplingParams:
    return SamplingParams(sampler="myopic", temperature=temperature, top_p=top_p)


def prompts_to_measure(
    model: LHTSForCausalLM,
    tokenizer: PreTrainedTokenizerBase | None,
    rows: Sequence[tuple[str, Row]],
    options: EvaluationOptions,
) -> list[list[int]]:
    """Tokenize a prompt from each row, which comes with its place in the source. With no rows, sample prompts.

    A document gives its first `prompt_length` tokens. Any other prompt that does not fit is an error. A model
    of short strings gets only empty prompts, unless `prompt_length` was given, so that its outputs are scored whole.
    """
    new_tokens = options.max_new_tokens
    if isinstance(options.prompt_length, Unset) and string_length(model, tokenizer, [row for _, row in rows] or None):
        return [model.config.empty_prompt] * options.num_prompts
    if not rows:
        return prompts_from_model(model, options.num_prompts, options.prompt_length, new_tokens, options.seed)
    tokenize = RowTokenizer.of(model, tokenizer, max_length=sys.maxsize, prompt_length=options.prompt_length)
    prompts = []
    for where, row in rows:
        tokens = next(tokenize(row, where))["input_ids"]
        remedy = f"{where} has {len(tokens)} tokens. Shorten it, or lower --max_new_tokens."
        check_context(len(tokens) + new_tokens, model.config.context_length, remedy)
        prompts.append(tokens)
    if isinstance(options.prompt_length, Unset) and "text" in rows[0][1]:
        logger.warning("The rows are documents, so each gives its first %d tokens as a prompt.", options.prompt_length)
    return prompts


def output_length(model: LHTSForCausalLM, prompts: list[list[int]], max_new_tokens: int) -> int:
    """Return `max_new_tokens`. If that is only a default and all prompts are empty, make room for whole strings."""
    if isinstance(max_new_tokens, Unset) and all(prompt == model.config.empty_prompt for prompt in prompts):
        return string_length(model) or int(max_new_tokens)
    return int(max_new_tokens)


class Comparison:
    """Draws from a model, from myopic temperature and from particles on the same prompts, and compares them."""

    def __init__(
        self,
        model: LHTSForCausalLM,
        tokenizer: PreTrainedTokenizerBase | None,
        prompts: list[list[int]],
        options: EvaluationOptions,
        stop: Sequence[str] = (),
    ) -> None:
        if len(prompts) < 2:
            raise ValueError("An interval needs at least 2 prompts. Give more.")
        self.config = model.config
        self.prompts = prompts
        self._same_prompt = all(prompt == prompts[0] for prompt in prompts)
        self.options = options.within(model.config.trained_temperatures)
        self.sampler = ElboSampler(
            model,
            tokenizer,
            output_length(model, prompts, options.max_new_tokens),
            stop=stop,
            ignore_eos=options.ignore_eos,
            batch_size=options.batch_size,
            seed=options.seed,
        )
        self._drawn: dict[SamplingParams, ScoredSamples] = {}

    def run(self, name: str = "The model") -> ModelResult:
        options = self.options
        resolve = self.sampler.resolve
        own = self.sampler.own
        targets = options.temperatures or []
        sweep = sorted({*(options.myopic_temperatures or []), *targets})
        top_p = [value for value in options.top_p or [] if value < 1]
        grid = [(T, t) for T in targets for t in sorted({*(options.heat_map_temperatures or []), 1.0})]
        plotted = [*(_myopic(top_p=p) for p in top_p), *(own(T, t) for T, t in grid)]
        compared = [*map(_myopic, sweep), *map(own, targets)]
        copies = dict.fromkeys(map(resolve, plotted), 1)  # settings that resolve alike are drawn once
        copies |= dict.fromkeys(map(resolve, compared), options.samples_per_prompt)
        particles = (options.bound_particles + (options.num_particles or 0)) * len(targets)
        with tqdm(total=len(self.prompts) * (sum(copies.values()) + particles), desc=name, unit="output") as bar:
            self.sampler.on_progress = bar.update
            self._drawn = {params: self.sampler.sample(self.prompts, params, n) for params, n in copies.items()}
            temperatures = [self._at(value, sweep) for value in targets]
        return ModelResult(
            name=name,
            trained_temperatures=self.config.trained_temperatures,
            horizon=self.config.horizon,
            length_policy=self.sampler.length_policy,
            num_prompts=len(self.prompts),
            max_new_tokens=self.sampler.max_new_tokens,
            prompts=self._texts(map(self._shown, self.prompts[:_SHOWN_PROMPTS])),
            temperatures=temperatures,
            myopic_sweep=[{"myopic_temperature": t, **self._figures(_myopic(t))} for t in sweep],
            top_p_sweep=[{"top_p": p, **self._figures(_myopic(top_p=p))} for p in top_p],
            heat_map=[self._with_both(T, t, sweep) for T, t in grid],
        )

    def _with_both(self, temperature: float, on_top: float, sweep: list[float]) -> SweepPoint:
        """Describe the model's text at a long horizon temperature, with a myopic one on top."""
        params = self.sampler.own(temperature, on_top)
        myopic = [self._samples(_myopic(value)) for value in sweep]
        excess = excess_repetition(self._samples(params), myopic, len(self.prompts), 4)
        figures = self._figures(params)
        return {
            "long_horizon_temperature": temperature,
            "myopic_temperature": on_top,
            "excess_repetition_4": excess,
            **figures,
        }

    def _shown(self, prompt: list[int]) -> list[int]:
        return [] if prompt == self.config.empty_prompt else prompt[len(self.config.start_tokens) :]

    def _samples(self, params: SamplingParams) -> ScoredSamples:
        return self._drawn[self.sampler.resolve(params)]

    def _figures(self, params: SamplingParams) -> TextFigures:
        return text_figures(self._samples(params), len(self.prompts), self._same_prompt)

    def _texts(self, rows: Iterable[list[int]]) -> list[str]:
        return [str(self.sampler.backend.tokenizer.decode(row)) for row in rows]

    def _particles(self, sampler: str | None, size: int, temperature: float, cost: float) -> ScoredSamples:
        """Run particles on the plain target. With `neutral_repeats`, their log Z-hat would be that of another one."""
        params = SamplingParams(
            sampler=sampler,
            long_horizon_temperature=temperature,
            num_particles=size,
            length_policy=self.sampler.length_policy,
            neutral_repeats=0,
        )
        return self.sampler.sample_particles(self.prompts, params, cost)

    def _at(self, temperature: float, sweep: list[float]) -> TargetResult:
        """Compare all samplers at one T. The baseline is picked on these same samples, which can only flatter it."""
        count = len(self.prompts)
        cost = self.sampler.length_cost(self.prompts, temperature)

        def elbo(samples: ScoredSamples) -> np.ndarray:
            return by_prompt(samples.elbo(temperature, cost), count)

        myopic = {value: self._samples(_myopic(value)) for value in sweep}
        best = max(myopic, key=lambda value: elbo(myopic[value]).mean())
        rows = {f"myopic {best:g}": myopic[best], "model": self._samples(self.sampler.own(temperature))}
        if size := self.options.bound_particles:
            rows[f"myopic, {size} particles"] = self._particles("particles", size, temperature, cost)
        if size := self.options.num_particles or 0:
            rows[f"model, {size} particles"] = self._particles(None, size, temperature, cost)
        baseline = elbo(myopic[best])
        bound = max(map(elbo, rows.values()), key=np.mean) if len(rows) > 2 else None
        gap = None if bound is None else mean(bound - baseline)
        samplers: list[SamplerResult] = []
        for name, samples in rows.items():
            closed = None
            if bound is not None and gap is not None and gap["low"] > 0:  # a share of a gap near 0 means nothing
                closed = jackknife(lambda own, low, high: (own - low) / (high - low), elbo(samples), baseline, bound)
            samplers.append(
                {
                    "name": name,
                    "elbo": mean(elbo(samples)),
                    "gain": mean(elbo(samples) - baseline),
                    "gap_closed": closed,
                    **text_figures(samples, count, self._same_prompt),
                    "excess_repetition_1": excess_repetition(samples, [*myopic.values()], count, 1),
                    "excess_repetition_4": excess_repetition(samples, [*myopic.values()], count, 4),
                    "samples": self._texts(samples.tokens[:: len(samples.tokens) // count][:_SHOWN_PROMPTS]),
                }
            )
        return TargetResult(
            long_horizon_temperature=temperature,
            length_cost=cost,
            best_myopic_temperature=best,
            log_z_bound=None if bound is None else mean(bound),
            samplers=samplers,
        )
