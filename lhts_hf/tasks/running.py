"""Running the samplers on a task, a batch at a time, through a journal."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..evaluation.metrics import repeats
from ..evaluation.samples import BeamSampler, ParticleSampler, Sampler
from ..evaluation.sampling import Engine
from ..files import Json
from ..inference.journal import Journal, batch_seed
from ..inference.prompts import whole_prompts
from ..inference.stopping import StopStrings
from ..model import LHTSForCausalLM
from .options import SamplerOptions
from .samplers import TRAINED, Outcome, Reply, Setting, decide, plan_draws
from .task import Task

Outcomes = dict[Setting, list[Outcome]]


class Run(NamedTuple):
    picking: list[int]  # the questions set aside to pick on, if any were
    reported: list[int]
    tried: Outcomes  # of samplers with several settings: on the picking part, or with none on the reported part
    chosen: Outcomes  # one setting for each sampler, on the reported part


@dataclass
class Runner:
    task: Task
    model: LHTSForCausalLM
    tokenizer: PreTrainedTokenizerBase
    options: SamplerOptions
    length_policy: str = "stepwise"
    neutral_repeats: int = 0

    def __post_init__(self) -> None:
        rows = [(question.where, self.task.prompter.row(question)) for question in self.task.questions]
        self.prompts = whole_prompts(self.model, self.tokenizer, rows, self.options.max_new_tokens)
        self.model.reference()  # this can load a second model, which is no sampler's cost
        self.stop = StopStrings(self.tokenizer, self.task.prompter.stop_strings())
        sizes = (self.options.max_new_tokens, self.model.end_token_ids, self.options.batch_size)
        self.engine = Engine(self.model, *sizes, paired=False, stop=self.stop if self.stop.strings else None)
        self.length_costs: dict[float, float | None] = {}

    def run(self, settings: Sequence[Setting], journal: Journal) -> Run:
        """Pick each sampler's best setting, and report on it. Ties go to the smaller K, then the lower temperature."""
        contested = [s for s in settings if sum(other.sampler == s.sampler for other in settings) > 1]
        picking, reported = self.task.split(self.options.num_picking if contested else self.options.num_picking or 0)
        first = self._outcomes(contested if picking else settings, picking or reported, journal, bool(picking))
        tried = {setting: first[setting] for setting in contested}
        totals = {setting: sum(outcome.score for outcome in tried.get(setting, [])) for setting in settings}
        names = dict.fromkeys(setting.sampler for setting in settings)
        best = [max((s for s in settings if s.sampler == name), key=totals.__getitem__) for name in names]
        chosen = self._outcomes(best, reported, journal, False) if picking else {s: first[s] for s in best}
        return Run(picking, reported, tried, chosen)

    def _outcomes(self, settings: Sequence[Setting], indices: list[int], journal: Journal, picks: bool) -> Outcomes:
        draws = plan_draws(settings, self.length_policy == "stepwise")
        distinct = list(dict.fromkeys(draws.values()))
        order = sorted(indices, key=lambda index: -len(self.prompts[index]))  # a lack of memory then shows at once
        found: dict[Setting, dict[int, Outcome]] = {setting: {} for setting in settings}
        title = f"{'Picking' if picks else 'Measuring'}, {len(order)} questions by {len(distinct)} samplers"
        with tqdm(total=len(order) * len(distinct), desc=title, unit="answer", smoothing=0) as progress:
            for draw, batch in self._batches(distinct, order):
                progress.set_postfix_str(draw.label)
                drawn = journal.recall([*draw, batch], partial(self._draw, draw, batch))
                for index, stored in zip(batch, drawn["replies"], strict=True):
                    replies = [Reply(**reply) for reply in stored]
                    marks = [self.task.marker(reply.text, self.task.questions[index]) for reply in replies]
                    for setting in (setting for setting in settings if draws[setting] == draw):
                        found[setting][index] = decide(setting, replies, marks, drawn["seconds"] / len(batch))
                progress.update(len(batch))
        return {setting: [outcomes[index] for index in indices] for setting, outcomes in found.items()}

    def _batches(self, draws: list[Setting], order: list[int]) -> Iterator[tuple[Setting, list[int]]]:
        """All draws answer a block of questions before any goes on, so that each prompt is read once."""
        for first in range(0, len(order), self.options.batch_size):
            block = order[first : first + self.options.batch_size]
            for draw in draws:
                size = max(1, self.options.batch_size // draw.size)
                for begin in range(0, len(block), size):
                    yield draw, block[begin : begin + size]

    def _sampler(self, draw: Setting) -> Sampler | ParticleSampler | BeamSampler:
        name, temperature, size = draw
        if name in ("greedy", "myopic"):
            return Sampler(None, temperature if name == "myopic" else 0.0)
        if name in TRAINED:
            return Sampler(temperature, 1.0 if name == "model" else 0.0, scored=False)
        if name == "beam":
            return BeamSampler(size)
        if temperature not in self.length_costs:
            self.length_costs[temperature] = self.engine.length_cost(self.prompts, temperature, self.length_policy)
        cost = self.length_costs[temperature]
        return ParticleSampler(temperature, size, cost, self.neutral_repeats, False, run_on=name == "particle_vote")

    def _draw(self, draw: Setting, batch: list[int]) -> Json:
        """The replies to a batch of questions, unmarked, so that a journal serves any marker."""
        sampler = self._sampler(draw)
        copies = draw.size if draw.sampler == "myopic" else 1
        engine = replace(self.engine, seed=batch_seed(self.options.seed, batch[0]))
        began = time.perf_counter()
        samples = engine.sample([self.prompts[index] for index in batch], sampler, copies)
        seconds = time.perf_counter() - began  # as if this sampler ran alone
        replies: list[list[Mapping[str, object]]] = [[] for _ in batch]
        for place, tokens in enumerate(samples.tokens):
            replies[place // copies].append(self._reply(tokens, samples.log_probs[place], 1, samples.rows[place]))
        for own, pool in zip(replies, samples.pools, strict=False):
            own += [self._reply(member.tokens, 0, member.weight, 0) for member in pool]
        return {"seconds": seconds, "replies": replies}

    def _reply(self, tokens: list[int], log_prob: float, weight: float, rows: int) -> Mapping[str, object]:
        has_ended = tokens[-1] in self.engine.end_token_ids
        text, has_stopped = self.stop.reply(tokens[:-1] if has_ended else tokens)
        cut_off = not (has_ended or has_stopped)
        return Reply(text, log_prob, weight, rows, len(tokens), repeats(tokens, 4)[0], cut_off)._asdict()
