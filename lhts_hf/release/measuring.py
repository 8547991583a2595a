"""Measure what an export loses, which is its KL divergence from q_T on replies that q_T samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..backends.torch.predictor import decode
from ..backends.torch.scoring import reply_states
from ..core.intervals import Estimate, mean
from ..hf.modeling import LHTSForCausalLM
from ..model.network import LogitFinish, Network
from ..model.policy import Policy
from ..model.prefix import pad_left
from ..sampling.independent import IndependentSamples
from ..sampling.pools import NO_TOKEN
from ..sampling.rules import Rules

MEASURED_REPLIES = 32
FITTED_REPLIES = 96
REPLY_LENGTH = 32
SMALL_LOSS = 0.05  # in nats a reply, as all distances here
QUESTIONS = Path(__file__).with_name("questions.txt")  # model-written prompts, for when the user gives none
_PATIENCE = 3  # seconds before a progress bar appears
_Item = TypeVar("_Item")


class MeasuredReply(NamedTuple):
    """Holds a prompt and a reply to it, as token ids."""

    prompt: list[int]
    reply: list[int]

    @property
    def inputs(self) -> list[int]:
        """The tokens whose last `len(reply)` positions predict the reply."""
        return self.prompt + self.reply[:-1]


class Distances(NamedTuple):
    """Holds two KL divergences from the trained model, in nats a reply, with 95% intervals over replies."""

    export: Estimate
    myopic: Estimate  # of the base model at ordinary temperature T, which is what training had to close

    @property
    def large_loss(self) -> float:
        """The distance beyond which an export has lost too much of what was trained."""
        return min(max(self.myopic["value"] / 4, SMALL_LOSS), 1.0)


Predict = Callable[[Sequence[MeasuredReply]], Iterator[Tensor]]  # each reply's logits, with any temperature applied


def progress(items: Iterable[_Item], description: str, total: int) -> Iterable[_Item]:
    """Wrap `items` in a progress bar, which shows on a terminal if they take long."""
    return tqdm(items, description, total, unit="reply", leave=False, delay=_PATIENCE, disable=None)


def reply_length(model: LHTSForCausalLM) -> int:
    return min(REPLY_LENGTH, (model.config.context_length or 2 * REPLY_LENGTH) // 2)


def _predictions(policy: Policy, temperature: float) -> Predict:
    layer = policy.network.get_output_embeddings()
    scale = policy.logit_scale(torch.tensor(temperature))

    def predict(samples: Sequence[MeasuredReply]) -> Iterator[Tensor]:
        prompts, replies = [sample.prompt for sample in samples], [sample.reply for sample in samples]
        for hidden in reply_states(policy, prompts, replies, temperature):
            logits = layer(hidden[None].to(layer.weight.dtype))[0].float()  # the layer itself may be adapted
            yield scale * LogitFinish.of(policy.network.config.get_text_config())(logits).cpu()

    return predict


def in_torch(network: Network, temperature: float) -> Predict:
    """Return a function that gives a stock model's logits, divided by `temperature`."""
    return _predictions(Policy(network, myopic_skip=True), temperature)


class Meter:
    """Samples replies from q_T, and measures how far another model's predictions of them are from q_T's own.

    The first prompts are for measuring, and the next ones for fitting. If there are too few, they are repeated.
    """

    def __init__(self, model: LHTSForCausalLM, temperature: float, prompts: Sequence[list[int]]) -> None:
        self.model = model
        self.temperature = temperature
        self._prompts = list(islice(cycle(prompts), MEASURED_REPLIES + FITTED_REPLIES))

    @cached_property
    def samples(self) -> list[MeasuredReply]:
        return self._draw(self._prompts[:MEASURED_REPLIES], seed=0)

    @cached_property
    def samples_to_fit(self) -> list[MeasuredReply]:
        return self._draw(self._prompts[MEASURED_REPLIES:], seed=1)

    @cached_property
    def myopic(self) -> Estimate:
        return self.distance(in_torch(self.model.reference().network, self.temperature))

    def distance(self, predict: Predict) -> Estimate:
        """Estimate KL(q_T || predict) for a reply. Summing over the vocabulary at each token lowers the noise."""
        expectations = self._expected
        totals = []
        predictions = progress(predict(self.samples), "Measuring", len(self.samples))
        for logits, expected in zip(predictions, expectations, strict=True):
            found = logits.log_softmax(-1)[:, : expected.shape[1]]  # a folded model has one more token
            totals.append(max(float((expected.exp() * (expected - found)).sum()), 0.0))
        if not np.isfinite(totals).all():
            raise ValueError("The export's predictions are not finite. If it is float16, use another --dtype.")
        return cast(Estimate, mean(np.array(totals)))

    @cached_property
    def _expected(self) -> list[Tensor]:
        predictions = _predictions(self.model.policy(), self.temperature)(self.samples)
        return [logits.log_softmax(-1) for logits in progress(predictions, "Measuring", len(self.samples))]

    def _draw(self, prompts: list[list[int]], seed: int) -> list[MeasuredReply]:
        generator = torch.Generator().manual_seed(seed)
        rules = Rules(
            reply_length(self.model),
            self.model.end_token_ids,
            uniforms=lambda pools, count: torch.rand(pools, count, dtype=torch.float64, generator=generator),
        )

        def replies() -> Iterator[list[int]]:
            for begin in range(0, len(prompts), MEASURED_REPLIES):
                rows = pad_left(prompts[begin : begin + MEASURED_REPLIES], self.model.config.start_token_id)
                batch = rows.at(torch.full((len(rows.input_ids),), self.temperature))
                for row in decode(IndependentSamples(1, rules), batch, self.model.policy()).ended.tokens[:, 0]:
                    yield row[row != NO_TOKEN].tolist()

        return list(map(MeasuredReply, prompts, progress(replies(), "Sampling", len(prompts))))
