"""`lhts generate`."""

import unicodedata
from dataclasses import dataclass
from typing import Any

from ..options import check_whole, checked_temperatures, option
from .parsing import parse, print_help_if_asked, take
from .shared_options import DEFAULT_MODEL, PromptOptions


@dataclass
class GenerateOptions(PromptOptions):
    model: str = option(DEFAULT_MODEL, "An LHTS checkpoint or a stock causal LM: a Hub id or a folder.")
    prompt: list[str] | None = option(None, "One or more prompts. With none, and no --prompts, an empty one.")
    long_horizon_temperature: list[float] | None = option(None, "One or more. By default the checkpoint's, else 1.")
    temperature: float = option(1.0, "Ordinary, myopic temperature on top. 0 is greedy.")
    num_particles: int | None = option(None, "Correct toward the true target with this many particles.")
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
        for name in ("max_new_tokens", "num_return_sequences", "num_prompts", "batch_size", "num_particles"):
            check_whole(name, getattr(self, name), 1)


def printable(text: str) -> str:
    """Indent the text, and spell out control characters so that they cannot drive the terminal."""
    safe = (repr(char)[1:-1] if unicodedata.category(char) == "Cc" and char not in "\n\t" else char for char in text)
    return "    " + "".join(safe).replace("\n", "\n    ")


def _sample(model: Any, rows: Any, temperature: float, options: GenerateOptions) -> dict[str, Any]:
    """The new tokens of each sampler, under its label."""
    inputs = {"input_ids": rows.input_ids, "attention_mask": rows.attention_mask}
    settings = {name: getattr(options, name) for name in ("max_new_tokens", "num_return_sequences", "top_k", "top_p")}
    inputs |= {name: value for name, value in settings.items() if value is not None}
    inputs["pad_token_id"] = [*model.end_token_ids, model.config.start_token_id][0]
    label = f"long horizon T={temperature:g}"
    label += f", myopic T={options.temperature:g}" if options.temperature != 1 else ""
    label += f", {options.num_particles} particles" if options.num_particles else ""
    both = {"long_horizon_temperature": temperature, "temperature": options.temperature}
    outputs = {label: model.generate(**inputs, **both, num_particles=options.num_particles)}
    if options.compare_myopic:
        combined = temperature * options.temperature
        base = type(model).from_base(model.reference().network) if model.config.base_finetuned else model
        both = {"long_horizon_temperature": 1.0, "temperature": combined}  # at T = 1 an adapter model is p
        outputs[f"myopic T={combined:g}"] = base.generate(**inputs, **both)
    return {label: ids[:, rows.input_ids.shape[1] :] for label, ids in outputs.items()}


def run(argv: list[str]) -> None:
    print_help_if_asked(argv, "generate", "Sample at long horizon and myopic temperatures.", [GenerateOptions])
    options = take(parse(argv, "generate", [GenerateOptions]), GenerateOptions)
    from itertools import islice

    from tqdm.auto import tqdm
    from transformers import set_seed

    from ..evaluation.prompts import prompts_from_rows
    from ..lm.prefix import pad_left
    from .machine import load_for_inference

    rows = list(islice(options.prompt_rows(options.prompt or [""]), options.num_prompts))
    model, tokenizer = load_for_inference(options.model, options.dtype)
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer. Save one into that folder with `save_pretrained`.")
    prompts = prompts_from_rows(model, tokenizer, rows, None, None, options.max_new_tokens)
    temperatures = options.long_horizon_temperature or [round(float(model.resolve_temperatures(None, 1)), 6)]
    if options.seed is not None:
        set_seed(options.seed)
    copies = options.num_return_sequences
    with tqdm(total=len(prompts) * len(temperatures), desc="Generating", leave=False, disable=None) as progress:
        for begin in range(0, len(prompts), options.batch_size):
            part = prompts[begin : begin + options.batch_size]
            batch = pad_left(part, model.config.start_token_id, model.device)
            outputs: dict[str, Any] = {}
            for temperature in temperatures:
                outputs |= _sample(model, batch, temperature, options)
                progress.update(len(part))
            for index, prompt in enumerate(part):
                for label, tokens in outputs.items():
                    for row in tokens[index * copies : (index + 1) * copies].tolist():
                        text = tokenizer.decode(prompt[1:] + row, skip_special_tokens=True)
                        progress.write(f"[{label}]\n{printable(str(text))}\n")
