"""`lhts generate`."""

import secrets
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import Json
from ..options import check_whole, checked_temperatures, option
from .parsing import Flags, parse, print_help_if_asked, take
from .reply_files import SUFFIXES, with_own_columns, write_rows
from .reporting import holding_files, progress_path, recorded_settings
from .shared_options import DEFAULT_MODEL, ParticleOptions, PromptSourceOptions
from .terminal import TerminalStreamer, printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ..model import LHTSForCausalLM

_RECORDED = ("num_particles", "length_policy", "neutral_repeats", "top_k", "top_p", "max_new_tokens")


@dataclass
class GenerateOptions(ParticleOptions, PromptSourceOptions):
    model: str = option(DEFAULT_MODEL, "An LHTS checkpoint or a stock causal LM: a Hub id or a folder.")
    prompt: list[str] | None = option(None, "One or more prompts. With none, and no --prompts, an empty one.")
    long_horizon_temperature: list[float] | None = option(None, "One or more. By default the checkpoint's, else 1.")
    temperature: float = option(1.0, "Ordinary, myopic temperature on top. 0 is greedy.")
    num_particles: int | None = option(None, "Sample the target itself, with this many particles.")
    compare_myopic: bool = option(False, "Also print the base model's sample at each T as a myopic temperature.")
    max_new_tokens: int = option(40, "The longest output.")
    num_return_sequences: int = option(1, "Outputs for each prompt.")
    top_k: int | None = option(None, "Sample from only this many tokens.")
    top_p: float | None = option(None, "Sample from only this much of the probability.")
    num_prompts: int | None = option(None, "Read only this many rows of --prompts.")
    batch_size: int = option(8, "Prompts decoded at once.")
    seed: int | None = option(None, "Makes the samples repeatable.")
    output: str | None = option(None, "Write the replies to this .jsonl or .csv file. A stopped run then resumes.")
    overwrite: bool = option(False, "Replace that file if it exists.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt and self.prompts:
            raise ValueError("Give --prompt or --prompts, not both.")
        if self.long_horizon_temperature is not None:
            checked_temperatures("long_horizon_temperature", self.long_horizon_temperature)
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise ValueError(f"`top_p` must be from 0 to 1, not {self.top_p}.")
        if self.output is not None and (Path(self.output).suffix.lower() not in SUFFIXES or Path(self.output).is_dir()):
            raise ValueError(f"--output names a file that ends in {' or '.join(SUFFIXES)}, not {self.output!r}.")
        check_whole("seed", self.seed, 0)
        check_whole("top_k", self.top_k, 0)
        for name in ("max_new_tokens", "num_return_sequences", "num_prompts", "batch_size", "num_particles"):
            check_whole(name, getattr(self, name), 1)


def _samplers(model: "LHTSForCausalLM", options: GenerateOptions) -> "dict[str, tuple[LHTSForCausalLM, Flags]]":
    """Under each label, the model to call and its options for `generate`."""
    shared = {name: getattr(options, name) for name in ("max_new_tokens", "num_return_sequences", "top_k", "top_p")}
    shared = {name: value for name, value in shared.items() if value is not None}
    shared["pad_token_id"] = [*model.end_token_ids, *model.config.empty_prompt][0]
    particles = options.particle_options(model.config) if options.num_particles else {}
    samplers = {}
    for temperature in options.long_horizon_temperature or [round(float(model.resolve_temperatures(None, 1)), 6)]:
        label = f"long horizon T={temperature:g}"
        label += f", myopic T={options.temperature:g}" if options.temperature != 1 else ""
        label += f", {options.num_particles} particles" if options.num_particles else ""
        both = {"long_horizon_temperature": temperature, "temperature": options.temperature}
        samplers[label] = model, {**shared, **both, **particles, "num_particles": options.num_particles}
        if options.compare_myopic:  # at T = 1 an adapter model is p
            base = model
            if model.config.kind == "full":
                base = type(model).from_base(model.reference().network, start_token_id=model.config.empty_prompt[0])
                base.config.start_token_id = model.config.start_token_id
            both = {"long_horizon_temperature": 1.0, "temperature": temperature * options.temperature}
            samplers[f"myopic T={both['temperature']:g}"] = base, {**shared, **both}
    return samplers


def _load(
    options: GenerateOptions, rows: list[Json]
) -> "tuple[LHTSForCausalLM, PreTrainedTokenizerBase, list[list[int]]]":
    """The model, its tokenizer, and a prompt for each row."""
    from ..inference.prompts import prompts_from_rows
    from .machine import load_for_inference

    model, tokenizer = load_for_inference(options.model, options.dtype)
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer. Save one into that folder with `save_pretrained`.")
    return model, tokenizer, prompts_from_rows(model, tokenizer, rows, None, None, options.max_new_tokens)


def _generate(model: "LHTSForCausalLM", prompts: list[list[int]], settings: Flags) -> list[list[int]]:
    """Each output's new tokens, up to and with the one that ended it."""
    from ..lm.model_prefix import pad_left

    ids, mask, _ = pad_left(prompts, model.config.start_token_id)
    rows = model.generate(ids, attention_mask=mask, **settings)[:, ids.shape[1] :].tolist()
    ends = model.end_token_ids
    return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]


def _print_replies(options: GenerateOptions) -> None:
    from tqdm.auto import tqdm
    from transformers import set_seed

    rows = [row for _, row in _records_and_rows(options)]
    model, tokenizer, prompts = _load(options, rows)
    samplers = _samplers(model, options)
    if options.seed is not None:
        set_seed(options.seed)
    copies = options.num_return_sequences
    start = len(model.config.start_tokens)
    if sys.stdout.isatty() and len(prompts) == copies == 1:
        for label, (sampler, settings) in samplers.items():
            _generate(sampler, prompts, {**settings, "streamer": TerminalStreamer(tokenizer, label, start)})
        return
    with tqdm(total=len(prompts) * len(samplers), desc="Generating", leave=False, disable=None) as progress:
        for begin in range(0, len(prompts), options.batch_size):
            part = prompts[begin : begin + options.batch_size]
            outputs = {}
            for label, (sampler, settings) in samplers.items():
                outputs[label] = _generate(sampler, part, settings)
                progress.update(len(part))
            for index, prompt in enumerate(part):
                for label, tokens in outputs.items():
                    for row in tokens[index * copies : (index + 1) * copies]:
                        text = str(tokenizer.decode(prompt[start:] + row, skip_special_tokens=True))
                        progress.write(f"[{label}]\n{printable(text)}\n")


def _records_and_rows(options: GenerateOptions) -> list[tuple[Json, Json]]:
    """Each input with all of its columns, and the row that the model is given for it."""
    from ..data.question_files import read_questions

    source = options.prompts or options.prompt or [""]
    prompter, questions = read_questions(source, options, limit=options.num_prompts, **options.reader_options())
    return [(dict(question.record), prompter.row(question)) for question in questions]


def _save_replies(options: GenerateOptions, output: Path) -> None:
    from tqdm.auto import tqdm
    from transformers import set_seed

    from ..data.templates import shared_length
    from ..evaluation.sampling import Engine
    from ..inference.journal import Journal, batch_seed, digest
    from ..lm.load_base import checksums

    records, rows = zip(*_records_and_rows(options), strict=True)
    model, tokenizer, prompts = _load(options, list(rows))
    samplers = _samplers(model, options)
    contents = {"prompts": digest(prompts), "weights": checksums(model, with_adapter=True)}
    journal = Journal(progress_path(output), {"command": "generate", **recorded_settings(options), **contents})
    engine = Engine(model, options.max_new_tokens, model.end_token_ids)
    copies = options.num_return_sequences
    seed = secrets.randbelow(2**31) if options.seed is None else options.seed
    seed = journal.batches[0][1]["seed"] if journal.batches else seed

    def sample(label: str, batch: list[int]) -> Json:
        set_seed(batch_seed(seed, batch[0]))
        sampler, settings = samplers[label]
        outputs = _generate(sampler, [prompts[index] for index in batch], settings)
        scores = engine.score_at_once([prompts[index] for index in batch for _ in range(copies)], outputs)
        return {"seed": seed, "outputs": outputs, "log_p": scores}

    def columns(label: str, index: int, tokens: list[int], log_p: float) -> Json:
        settings = samplers[label][1]
        finished = tokens[-1] in engine.end_token_ids
        # Some tokenizers drop the space that a text begins with, so the reply is decoded after its prompt.
        lead, whole = (
            str(tokenizer.decode(prompts[index] + part, skip_special_tokens=True))
            for part in ([], tokens[:-1] if finished else tokens)
        )
        return {
            "reply": whole[shared_length(lead, whole) :],
            "log_p": log_p,
            "num_tokens": len(tokens),
            "finished": finished,
            "model": options.model,
            "long_horizon_temperature": settings["long_horizon_temperature"],
            "myopic_temperature": settings["temperature"],
            **{name: settings.get(name) for name in _RECORDED},
            "seed": seed,
        }

    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    replies: list[list[Json]] = [[] for _ in prompts]
    with tqdm(total=len(prompts) * len(samplers), desc="Generating", unit="prompt") as progress:
        for begin in range(0, len(order), options.batch_size):
            batch = order[begin : begin + options.batch_size]
            for label in samplers:
                drawn = journal.recall([label, begin], partial(sample, label, batch))
                for place, reply in enumerate(zip(drawn["outputs"], drawn["log_p"], strict=True)):
                    replies[batch[place // copies]].append(columns(label, batch[place // copies], *reply))
                progress.update(len(batch))
    inputs = [record for record, own in zip(records, replies, strict=True) for _ in own]
    write_rows(output, with_own_columns(inputs, [reply for own in replies for reply in own]))
    journal.path.unlink()
    print(f"Wrote {len(inputs)} replies to {output}")


def run(argv: list[str]) -> None:
    print_help_if_asked(argv, "generate", "Sample at long horizon and myopic temperatures.", [GenerateOptions])
    options = take(parse(argv, "generate", [GenerateOptions]), GenerateOptions)
    if options.output is None:
        return _print_replies(options)
    with holding_files([Path(options.output)], options.overwrite, [options.prompts]):
        _save_replies(options, Path(options.output))
