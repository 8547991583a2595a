"""`LLM`: a model that answers lists of prompts."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..data.chats import Message
from ..data.columns import Row
from ..data.rows import is_chat
from ..data.tokenizing import RowTokenizer
from ..lm.generate_options import particles_remark, training_remark
from ..lm.load_base import ModelOrName
from ..lm.sampling_params import SamplingParams
from .backend import Backend
from .engine import Engine, Update, check_prompts
from .replies import Prompt, Reply, numbered
from .torch_backend import TorchBackend

Params = SamplingParams | Sequence[SamplingParams] | None  # one for all prompts, or one for each
_NO_LIMIT = 2**31


class LLM:
    """A model that writes replies with any sampler.

    Args:
        model: a Hub id, a folder, or a loaded model: an LHTS checkpoint or a stock causal LM.
        tokenizer: a tokenizer or its name, if the model does not bring one.
        dtype: the precision to load the weights in. By default float32 on a CPU, else the model's own.
        batch_size: the rows that are decoded at once. K particles, beams or samples of a vote are K rows.
    """

    def __init__(
        self,
        model: ModelOrName | Backend,
        *,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        dtype: str | torch.dtype | None = None,
        batch_size: int = 32,
    ) -> None:
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
        self.backend = model if isinstance(model, Backend) else TorchBackend.of(model, tokenizer, dtype)
        self.tokenizer = self.backend.tokenizer
        self.batch_size = batch_size
        self._rows = RowTokenizer(
            self.tokenizer,
            self.backend.start_token_id,
            self.backend.end_token_ids,
            self.backend.vocabulary_size,
            max_length=_NO_LIMIT,
            prompt_length=_NO_LIMIT,
            empty_prompt=self.backend.empty_prompt,
        )

    def generate(self, prompts: str | Iterable[str], params: Params = None) -> list[Reply]:
        """Continue each plain text."""
        texts = [prompts] if isinstance(prompts, str) else prompts
        return self._answer([{"prompt": text} for text in texts], params)

    def chat(self, prompts: str | Iterable[str | list[Message]], params: Params = None) -> list[Reply]:
        """Reply to each text as a user's message, or to each list of messages."""
        given = [prompts] if isinstance(prompts, str) else prompts
        chats = [[{"role": "user", "content": chat}] if isinstance(chat, str) else chat for chat in given]
        return self._answer([{"messages": chat} for chat in chats], params)

    def _answer(self, rows: list[Row], params: Params) -> list[Reply]:
        for remark in dict.fromkeys(filter(None, map(self.remark, _for_each(params, len(rows))))):
            warnings.warn(remark, stacklevel=3)
        return self.sample([self.tokenize(row, f"Prompt {number}") for number, row in enumerate(rows, 1)], params)

    # The rest is the package's own interface, and not the public one.

    def tokenize(self, row: Row, where: str = "The prompt") -> Prompt:
        """The whole prompt of a row of data: a text, a prompt, messages or `input_ids`."""
        return Prompt(next(self._rows(row, where))["input_ids"], is_chat=is_chat(row), where=where)

    def resolve(self, params: SamplingParams | None) -> SamplingParams:
        """`params` with the sampler named, and this model's defaults filled in."""
        return (params or SamplingParams()).resolved(self.backend.config, self.backend.defaults)

    def remark(self, params: SamplingParams) -> str | None:
        """What to warn of, if these settings, before they are resolved, may not do what their user expects."""
        resolved = self.resolve(params)
        given = params.long_horizon_temperature or self.backend.defaults.get("long_horizon_temperature")
        if resolved.kind.has_particles:
            return particles_remark(given if params.sampler is None else 1.0, resolved.temperature)
        if resolved.kind.reads == "trained":
            return training_remark(self.backend.config, torch.tensor([resolved.long_horizon_temperature]))
        return training_remark(self.backend.config, torch.tensor([given or 1.0])) if params.sampler is None else None

    def engine(self, spare_tokens: int = 0) -> Engine:
        return Engine(self.backend, spare_tokens)

    def updates(
        self, prompts: Sequence[Prompt], params: Params = None, *, streams: bool = False, engine: Engine | None = None
    ) -> Iterator[tuple[int, Update]]:
        """Each update as it comes, with the place of its prompt. All prompts are checked before any is run."""
        engine = engine or self.engine()
        prompts = numbered(prompts)
        groups: dict[SamplingParams, list[int]] = {}
        for index, own in enumerate(_for_each(params, len(prompts))):
            groups.setdefault(own, []).append(index)
        for own, indices in groups.items():
            check_prompts(self.backend, [prompts[index] for index in indices], own)

        for given, indices in groups.items():
            own = self.resolve(given)
            tokens = [prompts[index].tokens for index in indices]
            cost = self.backend.length_cost(tokens, own.long_horizon_temperature or 1.0, own.length_policy)
            indices.sort(key=lambda index: -len(prompts[index].tokens))  # a lack of memory then shows at once
            size = max(1, self.batch_size // own.branches)
            for batch in (indices[begin : begin + size] for begin in range(0, len(indices), size)):
                engine.add([prompts[index] for index in batch], own, streams=streams, length_cost=cost)
                while engine.is_busy:
                    for update in engine.step():
                        if update.error is not None:
                            raise update.error
                        yield batch[update.index], update

    def sample(
        self,
        prompts: Sequence[Prompt],
        params: Params = None,
        *,
        scores: bool = True,
        engine: Engine | None = None,
        on_reply: Callable[[], object] = lambda: None,
    ) -> list[Reply]:
        """A reply to each prompt.

        Args:
            scores: give the trained model's replies their `log_p`, which takes one more pass, of the base model.
            engine: an idle one, whose cache may hold these prompts already.
        """
        found: dict[int, Reply] = {}
        for index, update in self.updates(prompts, params, engine=engine):
            if update.reply is not None:
                found[index] = update.reply
                on_reply()
        if unscored := [index for index, reply in found.items() if scores and reply.log_p is None]:
            totals = self.backend.score([prompts[i].tokens for i in unscored], [found[i].tokens for i in unscored])
            for index, log_p in zip(unscored, totals, strict=True):
                reply = found[index]
                found[index] = replace(reply, log_p=log_p, pool=[replace(reply.pool[0], log_p=log_p)])
        return [found[index] for index in range(len(prompts))]


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(own, SamplingParams) for own in params):
        raise ValueError(f"`params` must be a SamplingParams or a list of them, not {type(params).__name__}.")
    if len(params) != count:
        raise ValueError(f"There are {len(params)} SamplingParams for {count} prompts. Give one, or one for each.")
    return params
