"""Replies with their own settings and random numbers, decoded side by side in one batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedTokenizerBase,
    SuppressTokensLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..evaluation.sampling import Engine
from ..lm.decode_loop import Extension, Prediction
from ..lm.decode_pools import NO_TOKEN, Pool
from ..lm.decode_torch import decode
from ..lm.decode_vocabulary import draw
from ..lm.generate_constraints import Processor
from ..lm.generate_processors import LHTSLogitsProcessor
from ..lm.model_prefix import Prompts, pad_left
from ..lm.particles_method import DistinctParticles
from ..lm.sampling_rules import Rules, final_tokens
from ..model import LHTSForCausalLM
from .jobs import Job, Update
from .settings import Settings
from .text import ReplyText

_LEAD = 8  # tokens of a text prompt that are decoded with its continuation
_NO_IDS = torch.zeros(0, dtype=torch.long)
_ENDED = Extension(_NO_IDS, _NO_IDS)


def _processors(model: LHTSForCausalLM, settings: Settings) -> Processor | None:
    """What acts on a step's scores, in the order of `generate`. None of them reads the ids."""
    steps: list[LogitsProcessor] = []
    if suppressed := model.generation_config.suppress_tokens:
        steps.append(SuppressTokensLogitsProcessor(suppressed, str(model.device)))
    if settings.temperature != 1:
        steps.append(LHTSLogitsProcessor(settings.temperature))
    if settings.top_k:
        steps.append(TopKLogitsWarper(settings.top_k))
    if settings.top_p < 1:
        steps.append(TopPLogitsWarper(settings.top_p))
    if settings.min_p:
        steps.append(MinPLogitsWarper(settings.min_p))
    return LogitsProcessorList(steps) if steps else None


class Reply:
    """One choice of a job, sampled a token at a time."""

    def __init__(
        self,
        model: LHTSForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        job: Job,
        choice: int,
        generator: torch.Generator,
    ) -> None:
        self.job = job
        self.choice = choice
        self.generator = generator
        self.prompt = job.prompts[choice // job.copies]
        self.end_token_ids = model.end_token_ids
        self.processors = _processors(model, job.settings)
        lead = [] if job.is_chat else self.prompt[-_LEAD:]
        self.text = ReplyText(tokenizer, lead, job.settings.stop, job.settings.keep_special_tokens)
        self.tokens: list[int] = []

    def begin(self, prompt: Prompts) -> None:
        """Called once, with this reply's row of the batch."""

    def step(self, prediction: Prediction) -> Extension:
        scores = self._processed(prediction.log_q)
        token = draw(scores.softmax(-1), torch.rand(1, generator=self.generator).to(scores.device)).cpu()
        self.tokens.append(int(token))
        is_last = len(self.tokens) == self.job.settings.max_new_tokens or self._has_stopped(self.tokens)
        self._send(self.tokens, is_last)
        return _ENDED if is_last else Extension(torch.zeros_like(token), token)

    def _processed(self, scores: Tensor) -> Tensor:
        return scores if self.processors is None else self.processors(None, scores)

    def _has_stopped(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.end_token_ids or (bool(self.text.stop) and self.text.read(tokens)[1])

    def _send(self, tokens: list[int], is_last: bool) -> None:
        if not (is_last or self.job.settings.stream):
            return
        tokens = [token for token in tokens if token != NO_TOKEN]
        piece = self.text.advance([token for token in tokens if token not in self.end_token_ids], is_last)
        if is_last:
            self.job.send(Update(self.choice, piece, "stop" if self._has_stopped(tokens) else "length", tuple(tokens)))
        elif piece:
            self.job.send(Update(self.choice, piece))


class ParticleReply(Reply):
    """One choice of a job, drawn from its own pool of particles."""

    def use_particles(self, length_cost: float | None, steered: bool) -> None:
        settings = self.job.settings
        rules = Rules(
            settings.max_new_tokens,
            self.end_token_ids,
            process=None if self.processors is None else lambda live, scores: self._processed(scores),
            should_stop=self._stopped_slots if settings.stop else None,
            uniforms=lambda pools, count: torch.rand(pools, count, dtype=torch.float64, generator=self.generator),
            length_costs=None if length_cost is None else torch.tensor([length_cost]),
            streams=settings.stream,
        )
        self.method = DistinctParticles(settings.num_particles, rules, settings.neutral_repeats, steered)

    def _stopped_slots(self, live: Pool, parents: Tensor) -> Tensor:
        slots = zip(live.filled[0].tolist(), live.tokens[0].tolist(), strict=True)
        return torch.tensor([[filled and self._has_stopped(tokens) for filled, tokens in slots]])

    def begin(self, prompt: Prompts) -> None:
        self.state = self.method.init(prompt)

    def step(self, prediction: Prediction) -> Extension:
        self.state, extension = self.method.step(self.state, prediction)
        if len(extension.tokens) == 0:
            _, winner, _ = self.method.result(self.state)
            self._send(winner.tokens[0, 0].tolist(), True)
        else:
            self._send(final_tokens(self.state)[0].tolist(), False)
        return extension


class SideBySide:
    """A method for `decode` that shows each reply only its own rows. Its state is how many rows each one has."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        self.replies = replies
        self.branches = max(1, *(reply.job.settings.num_particles for reply in replies))

    def init(self, prompts: Prompts) -> list[int]:
        for row, reply in enumerate(self.replies):
            reply.begin(prompts.take(torch.tensor([row])))
        return [1] * len(self.replies)

    def step(self, state: list[int], prediction: Prediction) -> tuple[list[int], Extension]:
        parents = []
        tokens = []
        first = 0
        for reply, count in zip(self.replies, state, strict=True):
            extension = _ENDED
            if count and not reply.job.cancelled:
                try:
                    extension = reply.step(Prediction(*(part[first : first + count] for part in prediction)))
                except Exception as error:  # it goes to this job's reader, and the other jobs go on
                    reply.job.cancel(error)
            parents.append(extension.parents + first)
            tokens.append(extension.tokens)
            first += count
        return [len(part) for part in tokens], Extension(torch.cat(parents), torch.cat(tokens))


def _replies(model: LHTSForCausalLM, tokenizer: PreTrainedTokenizerBase, job: Job) -> Sequence[Reply]:
    settings = job.settings
    generator = torch.Generator()
    if settings.seed is None:
        generator.seed()
    else:
        generator.manual_seed(settings.seed)
    if not settings.num_particles:
        return [Reply(model, tokenizer, job, choice, generator) for choice in range(job.choices)]
    engine = Engine(model, settings.max_new_tokens, model.end_token_ids)
    cost = engine.length_cost(job.prompts, settings.long_horizon_temperature, settings.length_policy)
    replies = [ParticleReply(model, tokenizer, job, choice, generator) for choice in range(job.choices)]
    for reply in replies:
        reply.use_particles(cost, steered=model.config.kind != "untrained")
    return replies


def decode_jobs(model: LHTSForCausalLM, tokenizer: PreTrainedTokenizerBase, jobs: Sequence[Job]) -> None:
    """Decode jobs of one `source` as one batch, and send each its updates."""
    replies = [reply for job in jobs for reply in _replies(model, tokenizer, job)]
    rows = pad_left([reply.prompt or model.config.empty_prompt for reply in replies], model.config.start_token_id)
    prompts = rows.at(torch.tensor([float(reply.job.settings.long_horizon_temperature) for reply in replies]))
    source = jobs[0].settings.source
    first = model.policy() if source == "model" else model.reference()
    is_steered = source == "particles" and model.config.kind != "untrained"
    decode(SideBySide(replies), prompts, first, model.policy() if is_steered else None)
