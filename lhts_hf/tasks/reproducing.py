"""The commands and the Python that give a sampler's replies again, outside the task."""

import inspect
import shlex
from collections.abc import Mapping
from dataclasses import fields, replace
from pprint import pformat

from ..answers.own_markers import marker_name
from ..data.options import PromptOptions
from ..files import Json
from ..inference.llm import LLM
from ..lm.sampling_params import SamplingParams
from .samplers import FROM_MYOPIC, OURS
from .task import Task

_WIDTH = 110
_WITH_LINE_BREAKS = ("template", "stop")  # flags that read \n as one


def _telling(params: SamplingParams) -> Json:
    """The resolved settings that this sampler uses."""
    names = ["sampler"]
    if params.sampler in OURS:
        names.append("long_horizon_temperature")
    if params.sampler in FROM_MYOPIC:
        names.append("temperature")
    if params.kind.is_wide:
        names.append("num_particles")
    names += ["length_policy", "neutral_repeats", "marker", "answer_pattern", "max_new_tokens"]
    if not params.kind.is_deterministic:
        names.append("seed")
    return {name: getattr(params, name) for name in names if getattr(params, name) is not None}


def _flags(values: Mapping[str, object]) -> list[str]:
    words = []
    for name, given in values.items():
        if given is True:
            words.append(f"--{name}")
        elif given is not None and given is not False:
            for text in map(str, given if isinstance(given, list) else [given]):
                if name in _WITH_LINE_BREAKS and "\\n" not in text:
                    text = text.replace("\n", "\\n")
                words.append(f"--{name}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}")
    return words


def _in_a_file(function: object) -> str | None:
    """A function as `--marker` names it, if that is sure to load the same one."""
    module = inspect.getmodule(function)
    name = getattr(function, "__name__", "")
    is_importable = module is not None and module.__name__ != "__main__" and getattr(module, name, None) is function
    return f"{inspect.getfile(module)}:{name}" if module and is_importable else None


def commands(llm: LLM, task: Task, params: SamplingParams) -> list[str]:
    """`lhts generate` on the task's questions. There is none where the model, the data or the marker has no name."""
    options = task.options
    if callable(params.marker):
        params = replace(params, marker=_in_a_file(params.marker))
        if params.marker is None:
            return []
    if llm.names is None or options.dataset is None or not isinstance(options.examples, str | None):
        return []
    prompting = {spec.name: getattr(options, spec.name) for spec in fields(PromptOptions)}
    sampling = {"myopic_temperature" if name == "temperature" else name: own for name, own in _telling(params).items()}
    values = {**llm.names, "dataset": options.dataset, **task.reading, "limit": options.limit, **prompting, **sampling}
    return [" ".join(["lhts generate", *_flags(values), "--output replies.jsonl"])]


def _call(name: str, arguments: list[str]) -> str:
    line = f"{name}({', '.join(arguments)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return f"{name}(\n" + "".join("    " + argument.replace("\n", "\n    ") + ",\n" for argument in arguments) + ")"


def python(llm: LLM, task: Task, params: SamplingParams, index: int) -> str:
    """A program that asks question `index` with its whole prompt. It assumes `llm` if the model has no name."""
    settings = {**_telling(params), **({"stop": list(params.stop)} if params.stop else {})}
    spelled = [f"{name}={marker_name(own) if callable(own) else repr(own)}" for name, own in settings.items()]
    row = task.prompter.row(task.questions[index])
    method, prompt = ("chat", row["messages"]) if "messages" in row else ("generate", row["prompt"])
    lines = ["from lhts_hf import LLM, SamplingParams", ""]
    if llm.names is not None:
        others = [f"{name}={own!r}" for name, own in llm.names.items() if name != "model"]
        lines.append(_call("llm = LLM", [repr(llm.names["model"]), *others]))
    if "<lambda>" in " ".join(spelled):
        spelled = [part.replace("marker=<lambda>", "marker=my_marker") for part in spelled]
    lines.append(_call("params = SamplingParams", spelled))
    if len(row) > 1:  # the chat template's variables go with the messages
        prompt = row
    lines.append(_call(f"replies = llm.{method}", [pformat([prompt], width=_WIDTH, sort_dicts=False), "params"]))
    return "\n".join([*lines, "print(replies[0].text)"])
