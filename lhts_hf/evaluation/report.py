"""Saved results as a terminal table and as one self-contained HTML page."""

from base64 import b64encode
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader

from ..files import Json
from ..hub.card import FIGURES, show
from .plots import as_png, frontier, heat_map
from .verdict import verdict

_COLUMNS = {
    "elbo": ("ELBO", 2),
    "gain": ("gain", 2),
    "gap_closed": ("gap closed", 2),
    "log_likelihood": ("log p/token", 2),
    "entropy": ("entropy/token", 2),
    "repetition_1": ("rep-1", 3),
    "repetition_4": ("rep-4", 3),
    "excess_repetition_1": ("excess rep-1", 3),
    "excess_repetition_4": ("excess rep-4", 3),
    "distinct_2": ("distinct-2", 3),
    "length": ("length", 1),
    "stopped": ("stopped", 2),
}


def _table(target: Json) -> list[Sequence[str]]:
    """One sampler a column, which keeps it narrow."""
    rows = [[r["name"], *(show(r.get(key), spec[1]) for key, spec in _COLUMNS.items())] for r in target["samplers"]]
    return list(zip(["sampler", *(title for title, _ in _COLUMNS.values())], *rows, strict=True))


def _setting(model: Json, settings: Json) -> str:
    stop = "no early stop" if settings["ignore_eos"] else f"length policy {model['length_policy']}"
    return (
        f"{model['num_prompts']} prompts from {settings['prompts'] or 'the base model'}, "
        f"up to {settings['max_new_tokens']} new tokens, {stop}."
    )


def _describe(model: Json, settings: Json) -> str:
    trained = model["trained_temperatures"]
    state = f"Trained for T from {trained[0]:g} to {trained[1]:g}" if trained else "Untrained, so only myopic"
    return f"{state}. {_setting(model, settings)}"


def card_results(model: Json, settings: Json) -> Json:
    """The part of one model's results that its card shows."""
    rows = [
        {
            **{key: row.get(key) for key in ("name", *FIGURES)},
            "long_horizon_temperature": at["long_horizon_temperature"],
        }
        for at in model["temperatures"]
        for row in at["samplers"]
    ]
    return {"setting": _setting(model, settings), "prompts": settings["prompts"] or "base model samples", "rows": rows}


def _heading(target: Json) -> str:
    bound = f", log Z >= {show(target['log_z_bound'])}" if target["log_z_bound"] else ""
    return f"T = {target['long_horizon_temperature']:g}{bound}"


def _benchmark_table(results: Json) -> list[list[str]]:
    figures = results["figures"]
    rows = [
        [name, *(show(value, 1 if name == "length" else 3) for value in row.values())] for name, row in figures.items()
    ]
    return [[results.get("rows", "myopic temperature"), *next(iter(figures.values()))], *rows]


def _benchmark_heading(results: Json) -> str:
    if "caption" in results:
        return results["caption"]
    settings = results["settings"]
    particles = f" with {settings['num_particles']} particles" if settings["num_particles"] else ""
    return (
        f"{results['benchmark']}: {settings['model']} at long horizon T = {settings['long_horizon_temperature']:g}"
        f"{particles}, {results['size']} items"
    )


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  " + "  ".join(map(str.rjust, row, widths)) for row in table]


def terminal_report(results: Json) -> str:
    if "benchmark" in results:
        table = aligned(_benchmark_table(results))
        return "\n".join([_benchmark_heading(results), *table, "", "Intervals are 95%, over items."])
    lines = []
    for model in results["models"]:
        lines += [model["name"], *verdict(model), "", _describe(model, results["settings"]), ""]
        for target in model["temperatures"]:
            lines += [_heading(target), *aligned(_table(target)), ""]
    lines.append("Intervals are 95%, over prompts. Gain is in nats over the best myopic temperature, paired by prompt.")
    return "\n".join(lines)


def render_page(template: str, /, **values: object) -> str:
    """A template of the package, by its path. Every value is escaped, and the filter `png` embeds a figure."""
    loader = PackageLoader(__name__.partition(".")[0], "")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["png"] = lambda figure: f"data:image/png;base64,{b64encode(as_png(figure)).decode()}"
    return environment.get_template(template).render(values)


def html_report(results: Json) -> str:
    return render_page(
        "evaluation/report.html",
        **results,
        benchmark_table=lambda: _benchmark_table(results),
        benchmark_heading=lambda: _benchmark_heading(results),
        table=_table,
        describe=_describe,
        heading=_heading,
        model_verdict=verdict,
        frontier=frontier,
        heat_map=heat_map,
    )
