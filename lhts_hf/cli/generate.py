"""`lhts generate`."""

import secrets
import sys
import warnings
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import Json
from ..options import check_whole, checked_temperatures, option
from .parsing import parse_options
from .reply_files import SUFFIXES, with_own_columns, write_rows
from .reporting import holding_files, progress_path, recorded_settings
from .shared_options import DEFAULT_MODEL, PromptSourceOptions, SamplingOptions
from .terminal import print_as_it_comes, printable

if TYPE_CHECKING:
    from ..inference.llm import LLM
    from ..inference.replies import Reply
    from ..inference.reply_runs import ReplyRun
    from ..lm.sampling_params import SamplingParams

MAX_RETURN_SEQUENCES = 10_000


@dataclass
class GenerateOptions(SamplingOptions, PromptSourceOptions):
    """Write replies with any sampler, to the terminal or to a file."""

    model: str = option(DEFAULT_MODEL, "A Hub id, a folder, a .gguf file, or the URL of an OpenAI-style server.")
    tokenizer: str | None = option(None, "A Hub id, a folder or a .gguf file, for a model that has no tokenizer.")
    prompt: list[str] | None = option(None, "One or more prompts. With none, and no --prompts, an empty one.")
    long_horizon_temperature: list[float] | None = option(None, "One or more. By default the sampler's or model's.")
    compare_myopic: bool = option(False, "Also print the base model's sample at each T as a myopic temperature.")
    max_new_tokens: int = option(40, "The longest output.")
    num_return_sequences: int = option(1, "Outputs for each prompt.")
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
        if self.output is not None and (Path(self.output).suffix.lower() not in SUFFIXES or Path(self.output).is_dir()):
            raise ValueError(f"--output names a file that ends in {' or '.join(SUFFIXES)}, not {self.output!r}.")
        for name in ("num_return_sequences", "num_prompts", "batch_size"):
            check_whole(name, getattr(self, name), 1)
        if self.num_return_sequences > MAX_RETURN_SEQUENCES:
            raise ValueError(f"The limit of --num_return_sequences is {MAX_RETURN_SEQUENCES:,}. Make several runs.")


def _temperatures(llm: "LLM", params: "SamplingParams") -> tuple[float, float]:
    """The long horizon and the myopic temperature to show: as they were asked for, or as a named sampler uses them."""
    if params.sampler is None:
        stored = llm.backend.defaults.get("long_horizon_temperature")
        return float(params.long_horizon_temperature or stored or 1), params.temperature
    resolved = llm.resolve(params)
    return resolved.long_horizon_temperature or 1.0, resolved.temperature


def _label(llm: "LLM", params: "SamplingParams") -> str:
    if params.sampler is not None:
        return llm.resolve(params).label
    label = f"long horizon T={_temperatures(llm, params)[0]:g}"
    if params.temperature != 1:
        label += f", myopic T={params.temperature:g}"
    if size := llm.resolve(params).num_particles:
        label += f", {size} particles"
    return label


def _settings(llm: "LLM", given: "SamplingParams", options: GenerateOptions) -> "dict[str, SamplingParams]":
    """The settings for each T, and for each comparison, under their labels."""
    settings = {}
    for temperature in options.long_horizon_temperature or [None]:
        params = replace(given, long_horizon_temperature=temperature)
        settings[_label(llm, params)] = params
        if options.compare_myopic:
            myopic = round(_temperatures(llm, params)[0] * options.temperature, 12)
            base = replace(given, sampler="myopic", num_particles=0, temperature=myopic)
            settings[f"myopic T={myopic:g}"] = base
    return settings


def _prepare(options: GenerateOptions) -> "ReplyRun":
    """Check the flags and the rows, then load the model, and check the prompts."""
    from ..data.question_files import read_questions
    from ..inference.reply_runs import ReplyRun
    from .machine import load_llm

    given = options.sampling_params(long_horizon_temperature=None)
    source = options.prompts or options.prompt or [""]
    prompter, questions = read_questions(source, options, limit=options.num_prompts, **options.reader_options())
    if any(question.temperature for question in questions):
        if len(options.long_horizon_temperature or ()) > 1 or options.compare_myopic:
            raise ValueError("These rows have their own long_horizon_temperature, so only one setting can be run.")
        if options.long_horizon_temperature:
            warnings.warn("A row's own long_horizon_temperature is used in place of the flag's.", stacklevel=1)
    llm = load_llm(options.model, options.tokenizer, options.dtype)
    settings = _settings(llm, given, options)
    run = ReplyRun(llm, prompter, questions, settings, options.num_return_sequences, options.batch_size)
    used = dict.fromkeys(run.params(label, index) for label in settings for index in range(len(questions)))
    for remark in dict.fromkeys(filter(None, map(llm.remark, used))):
        warnings.warn(remark, stacklevel=1)
    return run


def _echo(run: "ReplyRun", index: int) -> str:
    """What is printed before a reply: the plain text that it continues, and nothing of a chat."""
    prompt = run.prompts[index]
    return "" if prompt.is_chat else str(run.llm.tokenizer.decode(prompt.tokens, skip_special_tokens=True))


def _can_stream(run: "ReplyRun") -> bool:
    """Whether one reply is wanted in a terminal. Particles that stream bound their delay, which a seed must not see."""
    from ..lm.particles_method import MAX_DELAY

    return (
        sys.stdout.isatty()
        and len(run.prompts) == run.copies == 1
        and all(
            params.seed is None or params.max_new_tokens <= MAX_DELAY or not run.llm.resolve(params).kind.has_particles
            for params in run.settings.values()
        )
    )


def _print_replies(run: "ReplyRun") -> None:
    from tqdm.auto import tqdm

    def heading(label: str, index: int) -> str:
        return _label(run.llm, run.params(label, index)) if run.questions[index].temperature else label

    if _can_stream(run):
        for label in run.settings:
            updates = run.llm.updates(run.prompts, run.params(label, 0), streams=True)
            print_as_it_comes(heading(label, 0), chain([_echo(run, 0)], (update.text for _, update in updates)))
        return
    with tqdm(total=len(run.prompts), desc="Generating", unit="prompt", leave=False, disable=None) as progress:
        for _, batch in run.batches():
            replies = {label: run.sample(label, batch, scores=False) for label in run.settings}
            progress.update(len(batch))
            for place, index in enumerate(batch):
                for label, own in replies.items():
                    for reply in own[place * run.copies : (place + 1) * run.copies]:
                        progress.write(f"[{heading(label, index)}]\n{printable(_echo(run, index) + reply.text)}\n")


def _columns(llm: "LLM", reply: "Reply", params: "SamplingParams", options: GenerateOptions) -> Json:
    """What follows the input's columns in a reply's row."""
    resolved = llm.resolve(params)
    long_horizon, myopic = _temperatures(llm, params)
    return {
        "reply": reply.text,
        "log_p": reply.log_p,
        "num_tokens": len(reply.tokens),
        "finished": reply.finish_reason == "stop",
        "model": llm.backend.name,
        "long_horizon_temperature": long_horizon,
        "myopic_temperature": myopic,
        "num_particles": resolved.num_particles or None,
        "length_policy": resolved.length_policy,
        "neutral_repeats": resolved.neutral_repeats,
        "top_k": options.top_k,
        "top_p": options.top_p,
        "max_new_tokens": params.max_new_tokens,
        "seed": params.seed,
        "sampler": resolved.sampler,
        "min_p": options.min_p,
        "voted_answer": reply.answer,
        **({} if llm.backend.top_tokens is None else {"left_out": reply.left_out}),
    }


def _save_replies(run: "ReplyRun", options: GenerateOptions, output: Path) -> None:
    from tqdm.auto import tqdm

    from ..inference.journal import Journal, digest
    from ..inference.reply_runs import REPLIES_VERSION
    from ..training.pool_files import POOL, pool_cell

    model = {f"the model's {name}": value for name, value in run.llm.backend.identity().items()}
    tokens = [prompt.tokens for prompt in run.prompts]
    temperatures = [question.temperature for question in run.questions]
    contents = {
        "prompts": digest([tokens, temperatures] if any(temperatures) else tokens),
        "json_schema": next(iter(run.settings.values())).json_schema,  # the flag may only name its file
        "weights": model.pop("the model's weights", None),
    }
    identity = {
        "command": "generate",
        "replies_version": REPLIES_VERSION,
        **recorded_settings(options),
        **model,
        **contents,
    }
    journal = Journal(progress_path(output), identity)
    seed = secrets.randbelow(2**31) if options.seed is None else options.seed
    seed = journal.batches[0][1]["seed"] if journal.batches else seed
    run.settings = {label: replace(params, seed=seed) for label, params in run.settings.items()}

    has_pools = any(run.llm.resolve(params).kind.has_particles for params in run.settings.values())
    rows: list[list[Json]] = [[] for _ in run.prompts]
    with tqdm(total=len(run.prompts) * len(run.settings), desc="Generating", unit="prompt") as progress:
        for begin, batch in run.batches(longest_first=True):
            for label in run.settings:
                for place, reply in enumerate(run.recall(journal, label, begin, batch)):
                    index = batch[place // run.copies]
                    params = run.params(label, index)
                    columns = _columns(run.llm, reply, params, options)
                    if has_pools:
                        columns[POOL] = pool_cell(run.llm, run.prompts[index], params, reply) if reply.pool else None
                    rows[index].append(columns)
                progress.update(len(batch))
    inputs = [dict(question.record) for question, own in zip(run.questions, rows, strict=True) for _ in own]
    write_rows(output, with_own_columns(inputs, list(chain.from_iterable(rows))))
    journal.path.unlink()
    print(f"Wrote {len(inputs)} replies to {output}")


def run(argv: list[str]) -> None:
    options = parse_options(argv, "generate", GenerateOptions)
    if options.output is None:
        return _print_replies(_prepare(options))
    with holding_files([Path(options.output)], options.overwrite, [options.prompts, options.examples]):
        _save_replies(_prepare(options), options, Path(options.output))
