"""The HELM tasks, run by lm-evaluation-harness."""

import logging
from typing import NoReturn

import datasets
import numpy as np
from lm_eval import evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from rouge_score.rouge_scorer import RougeScorer

from ...evaluation.intervals import jackknife, mean
from ...files import Json
from .answer_scores import calibration_interval, exact_match, f1
from .helm_tasks import TASKS, Doc, load_docs
from .options import HelmOptions
from .perturbations import roughen, swap_gender
from .system import Output, System

_PERTURBATIONS = ("fairness", "robustness")


def rouge_2(output: str, answers: list[str]) -> float:
    return RougeScorer(["rouge2"], use_stemmer=True).score_multi(answers, output)["rouge2"].fmeasure


_SCORES = {"rouge_2": rouge_2, "exact_match": exact_match, "f1": f1}


class _Answerer(LM):
    """Answers up to the first line break, and keeps each answer's tokens and probability."""

    def __init__(self, system: System, seed: int) -> None:
        super().__init__()
        self.system = system
        self.seed = seed
        self.outputs: dict[tuple[str, float], Output] = {}

    def generate_until(self, requests: list[Instance]) -> list[str]:
        keys = [(prompt, options["temperature"]) for prompt, options in (request.args for request in requests)]
        size = requests[0].args[1]["max_gen_toks"]
        new = list(dict.fromkeys(keys))  # an unchanged text is asked once
        ids = {prompt: self.system.encode(prompt, size) for prompt in dict(new)}
        prompts = [ids[prompt] for prompt, _ in new]
        temperatures = [temperature for _, temperature in new]
        outputs = self.system.generate(prompts, temperatures, size, self.system.line_breaks, self.seed)
        self.outputs = dict(zip(new, outputs, strict=True))
        return [self.system.decode(self.outputs[key].tokens).split("\n")[0].strip() for key in keys]

    def loglikelihood(self, requests: list[Instance]) -> NoReturn:
        raise NotImplementedError("These tasks only generate.")

    loglikelihood_rolling = loglikelihood


def _versions(doc: Doc, seed: int) -> list[Doc]:
    """The original, and then one for each of the perturbations. An answer may be quoted from the changed passage."""
    fair = {key: swap_gender(doc[key]) for key in ("passage", "question")}
    rough = {key: roughen(doc[key], seed) for key in ("passage", "question")}
    return [doc, {**fair, "answers": [*doc["answers"], *map(swap_gender, doc["answers"])]}, {**doc, **rough}]


def load_items(options: HelmOptions) -> list[Json]:
    docs = load_docs(TASKS[options.benchmark], options)
    by_length = sorted(docs[options.num_fewshot :], key=lambda doc: len(doc["passage"]))  # batches need less padding
    return [{"examples": docs[: options.num_fewshot], "doc": doc} for doc in by_length]


def _harness_task(options: HelmOptions, examples: list[Doc], docs: list[Doc], temperature: float) -> ConfigurableTask:
    task = TASKS[options.benchmark]
    return ConfigurableTask(
        config={
            "task": f"{options.benchmark}_{temperature:g}",
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(docs)},
            "test_split": "test",
            "output_type": "generate_until",
            "doc_to_text": task.prompt,
            "doc_to_target": lambda doc: doc["answers"][0],
            "num_fewshot": len(examples),
            "fewshot_config": {"sampler": "first_n", "samples": examples},
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": task.new_tokens, "temperature": temperature},
            "process_results": lambda doc, outputs: {"score": _SCORES[task.score](outputs[0], doc["answers"])},
            "metric_list": [{"metric": "score", "aggregation": "mean", "higher_is_better": True}],
        }
    )


def measure(system: System, options: HelmOptions, items: list[Json], seed: int) -> list[Json]:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it would remark on its custom data at every batch
    count = 1 if options.benchmark == "xsum" else 1 + len(_PERTURBATIONS)
    docs = [version for item in items for version in _versions(item["doc"], options.seed)[:count]]
    tasks = [_harness_task(options, items[0]["examples"], docs, value) for value in options.temperatures]
    answerer = _Answerer(system, seed)
    samples = evaluate(answerer, {"tasks": {task.task_name: task for task in tasks}}, bootstrap_iters=0)["samples"]
    records = []
    for index, item in enumerate(items):
        doc = item["doc"]
        rows = [samples[task.task_name][index * count : (index + 1) * count] for task in tasks]
        texts = [versions[0]["filtered_resps"][0] for versions in rows]
        outputs = [answerer.outputs[rows[0][0]["arguments"][0][0], value] for value in options.temperatures]
        records.append(
            {
                "scores": [[version["score"] for version in versions] for versions in rows],
                "exact_match": [exact_match(text, doc["answers"]) for text in texts],
                "log_prob": [output.log_prob for output in outputs],
                "length": [len(output.tokens) for output in outputs],
                "input": doc["question"] or doc["passage"][:200],
                "expected": doc["answers"][0],
                "output": texts[-1],
            }
        )
    return records


def summarise(records: list[Json], options: HelmOptions) -> Json:
    """A perturbed figure takes, for each item, the worse of the original's score and the perturbed one's."""
    name = TASKS[options.benchmark].score
    figures: dict[str, Json] = {}
    for column, temperature in enumerate(options.temperatures):
        scores, correct, log_probs, lengths = (
            np.array([record[key][column] for record in records], dtype=float)
            for key in ("scores", "exact_match", "log_prob", "length")
        )
        found = {name: mean(scores[:, 0])}
        if options.benchmark == "xsum":
            found["perplexity"] = jackknife(lambda total, length: np.exp(-total / length), log_probs, lengths)
        else:
            for index, kind in enumerate(_PERTURBATIONS, 1):
                found[f"{name} {kind}"] = mean(scores[:, [0, index]].min(1))
            found["calibration error"] = calibration_interval(np.exp(log_probs), correct)
        for key, value in {**found, "length": mean(lengths)}.items():
            figures.setdefault(key, {})[f"{temperature:g}"] = value
    return {"size": len(records), "figures": figures}
