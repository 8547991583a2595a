"""Compare checkpoints of one chat model on the same prompts, random numbers and length cost, which is the first one's.

Each result is kept in the output folder under its checkpoint's name, and a rerun does only what is missing.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from keeping import once
from peft.helpers import rescale_adapter_scale
from precision import DTYPE

from lhts_hf import LLM, LHTSForCausalLM, SamplingParams
from lhts_hf.cli.machine import reuse_freed_memory
from lhts_hf.core.intervals import mean, show
from lhts_hf.data.options import PromptOptions
from lhts_hf.data.question_files import read_questions
from lhts_hf.evaluation.elbo import ElboSampler
from lhts_hf.evaluation.summaries import by_prompt, text_figures
from lhts_hf.files import Json

T = 0.5
LENGTH = 32


def measure(name: str, scale: float, options: argparse.Namespace) -> Json:
    """Sample the checkpoint with its adapter times `scale`, or with a scale of 0 myopic temperature."""
    model = LHTSForCausalLM.from_pretrained(name)
    llm = LLM(model)
    asked = llm.runner.ask(*read_questions(options.prompts, PromptOptions(chat=True), limit=options.limit))
    prompts = [prompt.tokens for prompt in asked]
    sampler = ElboSampler(model, None, LENGTH, batch_size=160)
    params = sampler.own(T) if scale else SamplingParams(sampler="myopic", temperature=T)
    with rescale_adapter_scale(model, scale or 1), torch.autocast("cpu", enabled=DTYPE == "bfloat16"):
        samples = sampler.sample(prompts, params, options.samples)
    return {
        "elbo": by_prompt(samples.elbo(T, 0), len(prompts)).tolist(),
        "lengths": by_prompt(np.array([*map(len, samples.tokens)]), len(prompts)).tolist(),
        "length_cost": sampler.length_cost(prompts, T),
        **text_figures(samples, len(prompts)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--scale", type=float, nargs="+", default=[], help="Factors for the last checkpoint's adapter.")
    parser.add_argument("--limit", type=int, help="Use only this many prompts.")
    parser.add_argument("--samples", type=int, default=4, help="The number of replies to each prompt.")
    parser.add_argument("--output", type=Path, default=Path("outputs/compare_checkpoints"))
    options = parser.parse_args()
    reuse_freed_memory()
    names = options.checkpoints
    jobs = {"myopic": (names[0], 0.0), **{Path(name).name: (name, 1.0) for name in names}}
    jobs |= {f"{Path(names[-1]).name} times {scale:g}": (names[-1], scale) for scale in options.scale}
    folder = options.output / f"{Path(options.prompts).stem}, {options.limit or 'all'} by {options.samples}"
    results = {title: once(folder / f"{title}.json", partial(measure, *job, options)) for title, job in jobs.items()}
    cost = results["myopic"]["length_cost"]
    elbos = [np.array(own["elbo"]) - cost * np.array(own["lengths"]) for own in results.values()]
    print("| | gain | over the first | log p/token | rep-4 | distinct 2-grams | length |")
    for (title, own), elbo in zip(results.items(), elbos, strict=True):
        gains = [show(mean(elbo - other)) for other in elbos[:2]]
        digits = {"log_likelihood": 2, "repetition_4": 3, "distinct_2": 3, "length": 1}
        print(f"| {title} | {' | '.join([*gains, *(show(own[name], count) for name, count in digits.items())])} |")


if __name__ == "__main__":
    main()
