"""A checkpoint's model card, written from its config."""

import codecs
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import GenerationConfig
from transformers.utils import cached_file

from ..core.intervals import show
from ..files import Json
from ..model.configuration import LHTSConfig
from ..model.reference import COPIED_BASE
from ..sampling.params import default_temperature
from .card_edits import UNSIGNED, is_generated, signed, with_edits
from .saved_model import CARD_PLOTS, CONFIG, LHTS, SavedModel, is_local_path

CARD_NAME = "README.md"
# The metadata in `config.card`, which stays true after more training.
_METADATA = ("license", "license_name", "license_link", "tags", "language", "datasets", "base_model")
LASTING = (*_METADATA, COPIED_BASE)
PLACE = 'name = "."  # this folder'
TAGS = ("lhts", "long-horizon-temperature-scaling")
FIGURES = {  # the title and the digits of each
    "elbo": ("ELBO", 2),
    "gain": ("gain", 2),
    "log_likelihood": ("log p/token", 2),
    "repetition_1": ("rep-1", 3),
    "repetition_4": ("rep-4", 3),
    "length": ("length", 1),
    "stopped": ("stopped", 2),
}
_DISTINCT = {"distinct_outputs": ("distinct samples", 2)}  # measured where there is no prompt
_SOURCES = {"corpus": "a corpus", "reference": "samples of the base model", "myopic": "myopic samples"}
_OF_AN_EXPORT = "The distance of these weights from the trained model is given above. Its own card has its results."
_TEMPLATE = """\
---
{{ card_data }}
---
{{ marker }}

# {{ title }}

{{ summary }}

## Use

{{ usage }}

## Training

| | |
|---|---|
{% for name, fact in facts.items() -%}
| {{ name }} | {{ fact }} |
{% endfor %}
## Results

{{ results }}

## Limits

{% for limit in limits -%}
- {{ limit }}
{% endfor %}
"""


def _as_str(card: bytes) -> str:
    return card.decode(errors="surrogateescape")


def is_model_card(readme: bytes) -> bool:
    """Return whether a README is meant for the Hub: it is ours, or it begins with a card's metadata."""
    return is_generated(_as_str(readme)) or readme.removeprefix(codecs.BOM_UTF8).startswith(b"---")


def copy_card(source: Path, target: Path) -> None:
    """Put the card of `source`, if it has one, where a copy of the model will be saved, so that edits go along."""
    if (source / CARD_NAME).is_file() and is_model_card(card := (source / CARD_NAME).read_bytes()):
        (target / CARD_NAME).write_bytes(card)


def merged_card(new: bytes, place: SavedModel) -> bytes | None:
    """Return the card `new` with the user's edits to the one in `place`, or None if that one is all the user's."""
    if CARD_NAME not in place.names:
        return new
    if not is_generated(old := _as_str(place.read(CARD_NAME))):
        return None
    earlier = ""
    if place.kind == LHTS:
        with suppress(ValueError, KeyError, TypeError):  # a damaged or newer checkpoint may be replaced too
            earlier = render_card(LHTSConfig.from_dict(place.settings(CONFIG)), None)
    return with_edits(_as_str(new), old, earlier).encode(errors="surrogateescape")


def find_license(name: str | None, **kwargs: Any) -> dict[str, str]:
    """Return the licence fields on a model's card, or {} if it has none, or cannot be reached."""
    try:
        data = ModelCard.load(Path(str(cached_file(name, CARD_NAME, **kwargs)))).data.to_dict() if name else {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return {key: value for key, value in data.items() if key.startswith("license") and key in LASTING}


def as_text(value: object) -> str:
    """Return Markdown that shows `value` as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|#&~!$])", r"\\\1", " ".join(str(value).split()))


def hub_id(name: str | None) -> str | None:
    """Return `name`, unless it is a folder of this machine."""
    return name if name and not is_local_path(name) else None


def hub_base(config: LHTSConfig) -> str | None:
    """Return the id of the base model on the Hub, if it has one."""
    card = config.card or {}
    return hub_id(config.base_model_name_or_path) or card.get("base_model") or card.get(COPIED_BASE)


def fill_card(metadata: Json, **sections: object) -> str:
    """Return a whole card of any kind of model: the Hub's `metadata`, and the `sections` that the template names."""
    tags = list(dict.fromkeys([*TAGS, *metadata.get("tags", [])]))
    data = ModelCardData(**{"license": "unknown", **metadata, "tags": tags})
    return signed(ModelCard.from_template(data, None, _TEMPLATE, marker=UNSIGNED, **sections).content)


def name_repository(card: bytes, repo_id: str) -> bytes:
    """Have the card's snippet load from the Hub, and not from the folder that it is run in."""
    return card.replace(PLACE.encode(), f"name = {repo_id!r}".encode())


def _usage(config: LHTSConfig) -> str:
    low, high = config.trained_temperatures or (1, 1)
    text = "It needs transformers and peft. Add `num_particles=8` to come closer to the target, at more cost."
    arguments = f"long_horizon_temperature={min(max(0.5 if (config.card or {}).get('chat') else 0.8, low), high):g}"
    prompt = '"the best way to"'
    if (config.card or {}).get("chat"):
        prompt = '[{"role": "user", "content": "Name a colour."}]'
    return (
        f"{text}\n\n```python\nfrom transformers import pipeline\n\n{PLACE}\n"
        f'generate = pipeline("text-generation", name, trust_remote_code=True)\nprompt = {prompt}\n'
        f'print(generate(prompt, {arguments}, max_new_tokens=20)[0]["generated_text"])\n```'
    )


def _licence(fields: Json) -> str:
    name = fields.get("license_name") or fields.get("license")
    return f", under the licence {as_text(name)}" if name else ""


def _training_facts(config: LHTSConfig) -> dict[str, str]:
    base = hub_base(config)
    run = (config.card or {}).get("training")
    revision = f" at revision {as_text(config.base_model_revision)}" if config.base_model_revision else ""
    licence = _licence(config.card or {})
    facts = {"Base model": (as_text(base) + revision if base else "A local model") + licence}
    if adapter := config.base_adapter:
        name = as_text(adapter["name"]) if adapter.get("name") else "A local one"
        facts["Finetuned with the peft adapter"] = f"{name}{_licence(adapter)}. A copy is in base_adapter/."
    if config.trained_temperatures is None:
        facts["Trained range"] = "None. This model is untrained, and so only myopic."
    else:
        facts["Trained weights"] = f"LoRA of rank {config.adapter['r']}" if config.adapter else "All"
        if not (config.is_base_at_one or config.myopic_skip or config.lookahead_rank):
            facts["Reads T through"] = "The temperature prefix alone"
        facts["Trained range"] = "T from {:g} to {:g}".format(*config.trained_temperatures)
        facts["Horizon"] = f"{config.horizon} tokens"
    facts["Length policy"] = as_text(config.length_policy)
    if run:
        loops = f", with no bonus for repeated {run['neutral_repeats']}-grams" if run["neutral_repeats"] else ""
        loss = "The tempered ELBO of the model's own samples"
        if run["sample_source"] in _SOURCES:
            loss = f"The {run['estimator'].replace('_', ' ')} estimator on {_SOURCES[run['sample_source']]}"
        if run["sample_source"] == "particles":
            loss = "The weighted likelihood of pools of particles"
        if run["sample_source"] == "siblings":
            loss = "Comparisons between the likely tokens of each step"
        facts["Loss"] = loss + loops
        facts["Compute"] = (
            f"{run['steps']:,} steps, {run['tokens']:,} tokens, {run['seconds'] / 60:.1f} minutes on "
            f"{as_text(run['hardware'])}, sampling included"
        )
        if earlier := run.get("earlier"):
            facts["Compute"] += (
                f". With the runs that it continues: {earlier['tokens'] + run['tokens']:,} tokens and "
                f"{(earlier['seconds'] + run['seconds']) / 60:.1f} minutes"
            )
    return facts


def _results(card: Json) -> str:
    parts = []
    if results := card.get("results"):
        shown = FIGURES | (_DISTINCT if any(row.get("distinct_outputs") for row in results["rows"]) else {})
        titles = ["T", "sampler", *(title for title, _ in shown.values())]
        lines = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
        for row in results["rows"]:
            figures = " | ".join(show(row[key], digits) for key, (_, digits) in shown.items())
            lines.append(f"| {row['long_horizon_temperature']:g} | {as_text(row['name'])} | {figures} |")
        parts += [
            as_text(results["setting"]),
            "\n".join(lines),
            "The tempered ELBO rises as a sampler nears p^(1/T). Gain is in nats an output, over the best myopic "
            "temperature that was tried. rep-n is the share of repeated n-grams, and stopped is the share of outputs "
            "that reached an end token. Intervals are 95%, over prompts.",
        ]
    elif watched := card.get("watched"):
        parts.append(
            f"At T = {watched['long_horizon_temperature']:g}, these weights gained {show(watched['gain'])} nats of "
            f"tempered ELBO over myopic sampling at the same T (95% interval, {watched['num_prompts']} prompts, up to "
            f"{watched['max_new_tokens']} tokens). That baseline is not tuned."
        )
    if not results:
        parts.append("Not yet compared with tuned myopic temperature. `lhts evaluate --write_card` adds that here.")
    if plots := card.get("plots"):
        parts.append(f"![{as_text(plots)}]({CARD_PLOTS})")
    return "\n\n".join([*parts, *filter(None, [card.get("notes")])])


def _model_index(results: Json) -> list[EvalResult]:
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type="custom",
            dataset_name=results["prompts"],
            metric_type="tempered_elbo_gain",
            metric_name=f"Nats over tuned myopic temperature at T = {row['long_horizon_temperature']:g}",
            metric_value=round(row["gain"]["value"], 3),
        )
        for row in results.get("rows", [])
        if row["name"] == "model" and row["gain"]
    ]


def _default_temperatures(config: LHTSConfig, generation_config: GenerationConfig | None) -> dict[str, str]:
    if generation_config is None or config.trained_temperatures is None:
        return {}
    generating = default_temperature(config, generation_config)
    scoring = getattr(generation_config, "long_horizon_temperature", None) or 1
    return {"Given no T": f"It generates at T = {generating:g}, and `forward` scores at T = {scoring:g}"}


def render_card(
    config: LHTSConfig,
    generation_config: GenerationConfig | None,
    usage: str | None = None,
    library_name: str = "transformers",
) -> str:
    """Return the card of a checkpoint. An export of it gives its own `usage`, in Markdown.

    An export's weights are not the measured ones, so its card has only the figures in its `usage`.
    """
    card = config.card or {}
    base = hub_base(config)
    title = f"LHTS for {base}" if base else "An LHTS model"
    metadata = {"library_name": library_name, "pipeline_tag": "text-generation", "base_model": base}
    metadata |= {key: value for key, value in card.items() if key in _METADATA}
    index = [] if usage else _model_index(card.get("results") or {})
    return fill_card(
        {**metadata, "model_name": title, "eval_results": index} if index else metadata,
        title=as_text(title),
        summary="Ordinary temperature sharpens one token at a time. This model uses Long Horizon Temperature Scaling "
        "(Shih, Sadigh and Ermon, 2023): it aims at p(x)^(1/T) over the whole output, where p is the base model.",
        usage=usage or _usage(config),
        facts=_training_facts(config) | _default_temperatures(config, generation_config),
        results=_OF_AN_EXPORT if usage else _results(card),
        limits=[
            "It only approximates the target, and is not trained for T outside its range.",
            "The target favours repetition and early stops. Being closer to it is not shown to make text better.",
            "It keeps the faults and biases of its base model.",
        ],
    )
