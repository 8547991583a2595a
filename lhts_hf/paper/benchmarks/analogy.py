"""The analogy benchmark."""

from pathlib import Path

import numpy as np

from ...evaluation.intervals import ratio
from ...files import Json
from .analogy_bank import fetch_bank, read_bank
from .analogy_questions import QUESTIONS, VARIANTS, Item, build_items, chosen, quoted
from .options import AnalogyOptions
from .system import System

_NEW_TOKENS = 8


def load_items(options: AnalogyOptions) -> list[Item]:
    bank = read_bank(Path(options.bank).expanduser() if options.bank else fetch_bank())
    return build_items(bank, min(options.limit or QUESTIONS, QUESTIONS), options.seed)


def measure(system: System, options: AnalogyOptions, items: list[Item], seed: int) -> list[Json]:
    """For each question: the answers at each temperature, and the choice that is likeliest under p as a whole."""
    settings = [t for t in options.temperatures for _ in range(options.samples_per_question if t else 1)]
    added = len(system.model.config.start_tokens)
    endings = [[system.encode(f" {quoted(pair)}", 0)[added:] for pair in item.question.choices] for item in items]
    room = [max(_NEW_TOKENS, *map(len, choices)) for choices in endings]
    prompts = [system.encode(item.prompt, size) for item, size in zip(items, room, strict=True)]
    repeated = [prompt for prompt in prompts for _ in settings]
    outputs = iter(system.generate(repeated, settings * len(items), _NEW_TOKENS, [], seed))
    records = []
    for item in items:
        question = item.question
        answers = [(t, system.decode(next(outputs).tokens)) for t in settings]
        picks = {t: [chosen(text, question.choices) for at, text in answers if at == t] for t in options.temperatures}
        records.append(
            {
                "variant": item.variant,
                "block": item.block,
                "accuracy": [np.mean([pick == question.answer for pick in row]) for row in picks.values()],
                "valid": [np.mean([pick is not None for pick in row]) for row in picks.values()],
                "input": question.text(),
                "expected": quoted(question.choices[question.answer]),
                "output": answers[-1][1],
            }
        )
    if options.joint_choice:
        scores = system.reference_log_probs([p for p in prompts for _ in range(4)], [e for row in endings for e in row])
        for record, item, likeliest in zip(records, items, np.reshape(scores, (-1, 4)).argmax(1), strict=True):
            record["joint choice"] = [int(likeliest == item.question.answer)] * len(options.temperatures)
    return records


def summarise(records: list[Json], options: AnalogyOptions) -> Json:
    """`accuracy` is at the lowest myopic temperature. Intervals are over blocks, whose questions share examples."""
    figures = {}
    accuracy = {}
    for variant in VARIANTS:
        own = [record for record in records if record["variant"] == variant]
        blocks = [record["block"] for record in own]
        accuracy[variant] = float(np.mean([record["accuracy"][-1] for record in own]))
        for key in ("accuracy", "valid", "joint choice")[: 2 + options.joint_choice]:
            columns = zip(options.temperatures, np.array([record[key] for record in own]).T, strict=True)
            figures[f"{variant} {key}"] = {
                f"{t:g}": ratio(np.bincount(blocks, column), np.bincount(blocks)) for t, column in columns
            }
    return {"size": len(records) // len(VARIANTS), "accuracy": accuracy, "figures": figures}
