"""`evaluate_task`, which takes a model and questions to a verdict."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ..answers.marking import choose_marker
from ..answers.own_markers import MarkerFunction
from ..data.question_files import Questions
from ..data.report import escaped, suggestion
from ..evaluation.results import new_results
from ..files import Json, digest, locked
from ..hf.backend import TorchBackend
from ..hub.guard import protecting
from ..inference.earlier_runs import with_recorded_start_token
from ..inference.journal import Journal, unfinished_identity
from ..inference.left_out import SMALL
from ..inference.length_bonuses import LENGTH_BONUSES
from ..inference.llm import LLM
from ..inference.replies import Prompt
from ..inference.rewards import load_reward, reward_identity
from ..model.loading import ModelOrName
from ..sampling.params import ResolvedParams, SamplingParams
from . import reproducing
from .options import QuestionOptions, SamplerOptions
from .progress import LATER_SETTINGS, KeptReplies, as_recorded
from .results import TaskResult
from .running import Clock, Runner, TaskRun
from .samplers import SettingName, differences, list_settings, own_settings
from .summary import TASK_VERSION, summarise
from .task import Task
from .verdict import baseline_of, verdict

_PARTICLE_OPTIONS = ("length_policy", "neutral_repeats")
_SHARED_OPTIONS = (*_PARTICLE_OPTIONS, *(name for name in LATER_SETTINGS if name != "json_schema"))
_READING_OPTIONS = ("dataset_split", "dataset_config", "streaming")
_LONGEST_SHOWN = 3000  # characters of the first prompt


def evaluate_task(
    llm: LLM | ModelOrName,
    questions: Questions,
    *,
    marker: str | MarkerFunction | None = None,
    progress_file: str | os.PathLike[str] | None = None,
    clock: Clock = time.perf_counter,
    **options: Any,
) -> TaskResult:
    """Ask your questions with each sampler, mark the replies, and say which sampler to use.

    This is `lhts evaluate task` in Python, and each flag of that command is a keyword here. Where a sampler has
    several settings, the best is picked on one part of the questions and reported on the rest.

    Args:
        llm: an `LLM`, or any model that `LLM` takes.
        questions: a file, a folder or a Hub data set, or rows such as `{"question": ..., "answer": ...}`.
        marker: how to mark a reply: "number", "choice", "text", "contains", "math", "json" or "fields". It can also be
            `function(reply, answers)` or its "file.py:name", which may take the row too, and returns a score from 0 to
            1 or a dict with a score for each field. By default the marker follows the answers.
        progress_file: a file in which to keep the replies as they come, so that the same call resumes.
        clock: the function that times the samplers. `time.process_time` suits a shared processor.
        options: any of the keywords below.

    Keyword Args:
        samplers: the samplers to compare, by default all that the model allows. One that is given by name runs at each
            of the values below. A `SamplingParams` runs as it is, with the task's settings where it has defaults.
        long_horizon_temperature: one or more values of T. By default each sampler has its own.
        num_particles: one or more values of K, for particles, beams and the samples of a vote.
        myopic_temperature: one or more temperatures for "myopic", "vote" and "likeliest". The default is 0.3 and 0.7.
        length_bonus: one or more bonuses for the search. The default is 0, 0.3 and 0.6, or with no picking only 0.3.
        num_picking: how many questions to set aside to pick settings on. The default is a third of 50 or more
            questions, up to 200.
        max_new_tokens, seed, json_schema, reward, length_policy, neutral_repeats, top_k, top_p, min_p,
            frequency_penalty, presence_penalty, repetition_penalty, logit_bias, ignore_eos: these hold for every
            sampler, and mean what they do in `SamplingParams`. The seed is 0 by default. The schema may be a file.
        batch_size: how many rows are decoded at once. The default is that of `llm`.
        limit: use only the first this many questions.
        answer_pattern: a regular expression. Only its last match in a reply, or that match's group, is marked.
        chat, system_prompt, template, examples, num_examples, stop: these shape the prompt, as in docs/data.md.
        question_column, answer_column, context_column, choices_column: the columns to read, if their names are not
            the usual ones. A list of answer columns makes each a field of one answer.
        dataset_split, dataset_config, streaming: which part of a data set to read, and whether to stream it.

    Returns:
        A `TaskResult` with the verdict, the figures and every reply.

    Example:
        >>> from lhts_hf import LLM, SamplingParams, evaluate_task
        >>> llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> rows = [{"question": "6 x 7?", "answer": "42"}, {"question": "8 x 9?", "answer": "72"}]
        >>> samplers = ["greedy", SamplingParams(sampler="search", num_particles=2)]
        >>> result = evaluate_task(llm, rows, samplers=samplers, max_new_tokens=4)
        >>> list(result.accuracy)
        ['greedy', 'search']
        >>> replies = llm.chat(["7 x 7?"], result.best)
    """
    if isinstance(llm, LLM):
        options.setdefault("batch_size", llm.batch_size)
    if isinstance(options.get("examples"), os.PathLike):
        options["examples"] = os.fspath(options["examples"])
    asking = [spec.name for spec in fields(QuestionOptions) if spec.name != "dataset"]
    groups = [asking, [spec.name for spec in fields(SamplerOptions)], _SHARED_OPTIONS, _READING_OPTIONS]
    known = [name for names in groups for name in names]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"evaluate_task has no option {unknown[0]!r}.{suggestion(unknown[0], known)}")
    asked, sampling, common, reading = ({n: options[n] for n in names if n in options} for names in groups)

    sampler_options = SamplerOptions(**sampling)
    common["reward"] = load_reward(common.get("reward"))
    shared = SamplingParams(**common)
    if isinstance(questions, str | os.PathLike):
        task = Task.read(QuestionOptions(os.fspath(questions), **asked), marker=marker, **reading)
    else:
        task = Task.read(QuestionOptions(**asked), questions, marker)
    task.split(sampler_options.num_picking)
    progress = None if progress_file is None else Path(progress_file).expanduser()
    model_name = llm.backend.name if isinstance(llm, LLM) else llm
    rewards = [common.get("reward"), *(getattr(own, "reward", None) for own in sampler_options.samplers or [])]
    code = [name.rpartition(":")[0] for name in (marker, *rewards) if isinstance(name, str)]
    inputs = _local_paths(questions, options.get("examples"), options.get("json_schema"), model_name, *code)
    lock = locked(progress, progress.with_name(f".{progress.name}.lhts-lock")) if progress else nullcontext()
    with protecting(inputs), lock:
        model = llm if isinstance(llm, LLM) else LLM(llm, batch_size=sampler_options.batch_size)
        evaluation = Evaluation.prepare(model, task, sampler_options, shared, progress)
        return replace(evaluation, clock=clock, inputs=inputs).run()


def _local_paths(*given: object) -> list[str]:
    """Return the absolute paths of those arguments that name files or folders."""
    paths = [os.path.expanduser(name) for name in given if isinstance(name, str | os.PathLike)]
    return [os.path.abspath(path) for path in paths if os.path.exists(path)]


def _show(prompt: str) -> None:
    if len(prompt) > _LONGEST_SHOWN:
        half = _LONGEST_SHOWN // 2
        prompt = f"{prompt[:half]}\n[{len(prompt) - 2 * half:,} more characters]\n{prompt[-half:]}"
    lines = "".join(f"\n  | {line}" for line in escaped(prompt).split("\n"))
    print(f"The first prompt, as the model sees it:{lines}", file=sys.stderr)


@dataclass(frozen=True)
class Evaluation:
    """A task on one model, checked and ready to run."""

    llm: LLM
    task: Task
    options: SamplerOptions
    settings: dict[ResolvedParams, SettingName]
    prompts: list[Prompt]
    kept: KeptReplies
    model: Json  # the backend's identity
    recorded: Json  # the settings that all replies share, with the defaults filled in
    clock: Clock = time.perf_counter
    inputs: Sequence[str] = ()

    @classmethod
    def prepare(
        cls, llm: LLM, task: Task, options: SamplerOptions, shared: SamplingParams, progress: Path | None = None
    ) -> "Evaluation":
        """Refuse what cannot run, and show the first prompt. `shared` has the settings that `options` lack."""
        earlier = unfinished_identity(progress) if progress else {}  # a stopped run keeps the defaults that it had
        llm = with_recorded_start_token(llm, progress)
        task = task.for_model(llm, earlier.get("chat", False) if earlier else None)
        print(task.description(), file=sys.stderr)
        if shared.neutral_repeats is None and shared.length_policy in (None, earlier.get("length_policy")):
            shared = replace(shared, neutral_repeats=earlier.get("neutral_repeats"))
        stop = task.prompter.stop_strings()
        shared = replace(shared, max_new_tokens=options.max_new_tokens, seed=options.seed, stop=stop)
        shared = replace(shared, json_schema=options.json_schema)
        if options.length_bonus is None and task.split(options.num_picking)[0]:
            options = replace(options, length_bonus=list(LENGTH_BONUSES))  # never picked on the reported questions
        settings = list_settings(llm, options, shared)
        rows = min(options.batch_size, llm.backend.max_rows or options.batch_size)
        for size in {setting.branches for setting in settings}:
            llm.backend.check_room(max(1, min(len(task.questions), rows // size)), size)
        prompts = as_recorded(llm.runner.ask(task.prompter, task.questions, settings), llm.backend, earlier)

        def as_json(values: Json) -> Json:
            return values | ({"reward": reward_identity(values["reward"], prompts)} if values.get("reward") else {})

        resolved = llm.runner.resolve(replace(shared, sampler="particles"))
        model = llm.backend.identity()
        recorded = {name: getattr(resolved, name) for name in _PARTICLE_OPTIONS}
        recorded |= {"dtype": model.get("dtype"), "stop": list(stop), "chat": task.prompter.chat}
        given = {name: differences(shared).get(name) for name in LATER_SETTINGS}
        identity = {
            "benchmark": "task",
            "task_version": TASK_VERSION,
            "prompts": digest([prompt.tokens for prompt in prompts]),
            "tokenizer": digest(sorted(llm.tokenizer.get_vocab().items())),
            **{name: getattr(options, name) for name in ("max_new_tokens", "seed")},
            "batch_size": earlier.get("batch_size", options.batch_size),  # A stopped run may go on with a smaller one.
            **as_json(given),
            **recorded,
            **model,
        }
        journal = None if progress is None else Journal(progress, identity)
        kept = KeptReplies(llm.backend, journal, lambda draw: as_json(own_settings(llm, draw, shared)))
        recorded |= given | {"reward": getattr(shared.reward, "name", None)}
        evaluation = cls(llm, task, options, settings, prompts, kept, model, recorded)
        _show(evaluation.first_prompt)
        return evaluation

    @property
    def first_prompt(self) -> str:
        return str(self.llm.tokenizer.decode(self.prompts[0].tokens, clean_up_tokenization_spaces=False))

    def run(self) -> TaskResult:
        run = Runner(self.llm, self.task, self.prompts, self.options, self.kept, self.clock).run(self.settings)
        config = self.llm.backend.config
        data = {
            **new_results(self._recorded_settings()),
            **summarise(self.task, run),
            "first_prompt": self.first_prompt,
            "is_trained": self.llm.backend.is_trained,
            "trained_temperatures": config and config.trained_temperatures and list(config.trained_temperatures),
        }
        params = {run.name(setting).key: self._with_voting(setting) for setting in run.chosen}
        found = verdict(data)
        best = params[found["use"] or baseline_of(data)]
        found["commands"] = reproducing.commands(self.llm, self.task, best)
        found["python"] = reproducing.python(self.llm, self.task, best, run.reported[0])
        found["warnings"] += reproducing.obstacles(self.task, best) + self._left_out(run) + self._on_rewards(run)
        return TaskResult(best, params, {**data, "verdict": found}, self._run_with_marker, self.inputs)

    def _left_out(self, run: TaskRun) -> list[str]:
        """Warn of the samplers that a server's short list of tokens may have changed."""
        bounds = {run.name(own).label: fmean(o.pool[0].left_out for o in found) for own, found in run.chosen.items()}
        shares = ", ".join(f"{bound:.0%} with {label}" for label, bound in bounds.items() if bound > SMALL)
        if not shares:
            return []
        return [
            f"The server lists only the {self.llm.backend.top_tokens} likeliest tokens of a step, and no other was "
            f"drawn. On average the others held up to this much of a reply's probability: {shares}."
        ]

    def _on_rewards(self, run: TaskRun) -> list[str]:
        """Pass on the first sampler's report of a reward that failed. Plain rejections are in the table of costs."""
        for setting, outcomes in run.chosen.items():
            pairs = zip(run.reported, outcomes, strict=True)
            if failed := [(index, outcome.reward_error) for index, outcome in pairs if outcome.reward_error]:
                index, error = failed[0]
                return [
                    f"With {run.name(setting).label}, the reward failed on {len(failed)} of {len(outcomes)} questions, "
                    f"and each such text counts as rejected. {self.prompts[index].where}: {error}"
                ]
        return []

    def _with_voting(self, setting: ResolvedParams) -> ResolvedParams:
        """Give a vote the task's marker, unless it has its own, so that it chooses the same reply outside the task."""
        if setting.kind.pick != "vote" or setting.marker or setting.answer_pattern:
            return setting
        return replace(setting, marker=self.task.marker.for_votes, answer_pattern=self.task.marker.pattern)

    def _recorded_settings(self) -> Json:
        options = self.task.options
        backend = self.llm.backend
        asked = {spec.name: getattr(options, spec.name) for spec in fields(options)}
        asked["dataset"] = options.dataset or "Python"
        asked["examples"] = options.examples if isinstance(options.examples, str | None) else "Python"
        device = backend.model.device.type if isinstance(backend, TorchBackend) else None
        model = {"model": backend.name, "device": device}
        samplers = self.options.samplers and list(dict.fromkeys(name.key for name in self.settings.values()))
        return model | self.task.reading | asked | vars(self.options) | {"samplers": samplers} | self.recorded

    def _run_with_marker(self, marker: str | MarkerFunction | None, pattern: str | None) -> TaskResult:
        if changed := [name for name, value in self.llm.backend.identity().items() if value != self.model[name]]:
            raise ValueError(f"The model now differs in {', '.join(changed)}. Call evaluate_task again.")
        task = self.task
        options = replace(task.options, marker=marker if isinstance(marker, str) else None, answer_pattern=pattern)
        chosen = choose_marker(task.questions, marker, pattern, task.is_chat)
        return replace(self, task=replace(task, options=options, marker=chosen)).run()
