"""`lhts generate`."""

import sys
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from ..options import check_whole, checked_temperatures, option
from .parsing import Flags, parse, print_help_if_asked, take
from .shared_options import DEFAULT_MODEL, ParticleOptions, PromptOptions
from .terminal import TerminalStreamer, printable

if TYPE_CHECKING:
    from ..model import LHTSForCausalLM


@dataclass
class GenerateOptions(ParticleOptions, PromptOptions):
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

    def __post_init__(self) -> None:
        if self.prompt and self.prompts:
            raise ValueError("Give --prompt or --prompts, not both.")
        if self.long_horizon_temperature is not None:
            checked_temperatures("long_horizon_temperature", self.long_horizon_temperature)
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise ValueError(f"`top_p` must be from 0 to 1, not {self.top_p}.")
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


def run(argv: list[str]) -> None:
    print_help_if_asked(argv, "generate", "Sample at long horizon and myopic temperatures.", [GenerateOptions])
    options = take(parse(argv, "generate", [GenerateOptions]), GenerateOptions)
    from tqdm.auto import tqdm
    from transformers import set_seed

    from ..inference.prompts import prompts_from_rows
    from ..lm.prefix import pad_left
    from .machine import load_for_inference

    rows = list(islice(options.prompt_rows(options.prompt or [""]), options.num_prompts))
    model, tokenizer = load_for_inference(options.model, options.dtype)
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer. Save one into that folder with `save_pretrained`.")
    prompts = prompts_from_rows(model, tokenizer, rows, None, None, options.max_new_tokens)
    samplers = _samplers(model, options)
    if options.seed is not None:
        set_seed(options.seed)
    copies = options.num_return_sequences
    if sys.stdout.isatty() and len(prompts) == copies == 1:
        ids, mask, _ = pad_left(prompts, model.config.start_token_id)
        for label, (sampler, settings) in samplers.items():
            streamer = TerminalStreamer(tokenizer, label, len(model.config.start_tokens))
            sampler.generate(ids, attention_mask=mask, streamer=streamer, **settings)
        return
    with tqdm(total=len(prompts) * len(samplers), desc="Generating", leave=False, disable=None) as progress:
        for begin in range(0, len(prompts), options.batch_size):
            part = prompts[begin : begin + options.batch_size]
            ids, mask, _ = pad_left(part, model.config.start_token_id)
            outputs = {}
            for label, (sampler, settings) in samplers.items():
                outputs[label] = sampler.generate(ids, attention_mask=mask, **settings)[:, ids.shape[1] :]
                progress.update(len(part))
            for index, prompt in enumerate(part):
                for label, tokens in outputs.items():
                    for row in tokens[index * copies : (index + 1) * copies].tolist():
                        text = str(
                            tokenizer.decode(prompt[len(model.config.start_tokens) :] + row, skip_special_tokens=True)
                        )
                        progress.write(f"[{label}]\n{printable(text)}\n")
