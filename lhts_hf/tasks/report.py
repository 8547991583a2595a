"""A task's results in the terminal and as a page."""

import textwrap

from ..evaluation.report import aligned, render_page
from ..files import Json
from ..lm.load_versions import check_version
from .plots import accuracy_against_cost, pass_at_k
from .summary import TASK_VERSION
from .verdict import baseline_of, percent, points

_MOST_SHOWN = 100  # questions


def _setting(results: Json) -> str:
    settings = results["settings"]
    grouped = f" in {results['num_groups']} groups" if results["num_groups"] < results["size"] else ""
    picked = f" Settings were picked on {results['num_picking']} others." if results["num_picking"] else ""
    return (
        f"{settings['model']} on {results['size']} questions{grouped} from {settings['dataset']}, with up to "
        f"{settings['max_new_tokens']} new tokens and the marker {results['marker']}.{picked}"
    )


def _gap(results: Json, name: str, other: str | None) -> str:
    gap = results["differences"][name].get(other)
    return points(gap) + "*" * gap["clear"] if gap else ""


def _accuracy_table(results: Json) -> list[list[str]]:
    base = baseline_of(results)
    table = [["sampler", "accuracy", f"against {base}", "rival", "against rival"]]
    for name, own in results["samplers"].items():
        accuracy = percent(results["figures"]["accuracy"][name])
        gaps = [_gap(results, name, base), own["rival"] or "", _gap(results, name, own["rival"])]
        table.append([own["label"], accuracy, *gaps])
    return table


def _cost_table(results: Json) -> list[list[str]]:
    columns = {
        "rows": ("model rows", ".0f"),
        "seconds": ("seconds", ".3g"),
        "pass_at_k": ("pass@K", ".1%"),
        "length": ("length", ".0f"),
        "repetition_4": ("rep-4", ".3f"),
        "cut_off": ("cut off", ".0%"),
        "unanswered": ("no answer", ".0%"),
    }
    table = [["sampler", *(title for title, _ in columns.values())]]
    for name, own in results["samplers"].items():
        cells = [(results["figures"][figure][name], style) for figure, (_, style) in columns.items()]
        table.append([own["label"], *(format(cell["value"], style) if cell else "n/a" for cell, style in cells)])
    return table


def _tried_table(results: Json) -> list[list[str]]:
    rows = [
        [own["label"], percent(own["accuracy"]), f"{own['rows']['value']:.0f}", "picked" * own["chosen"]]
        for own in results["tried"]
    ]
    return [["setting", "accuracy", "model rows", "choice"], *rows]


def _legend(results: Json) -> str:
    return (
        "Brackets hold 95% intervals, and differences are in points, paired by question. * marks one that stays clear "
        f"after allowing for {results['comparisons']} comparison(s). Costs are for one question."
    )


def terminal_report(results: Json) -> str:
    check_version(results.get("task_version"), TASK_VERSION, "This task's result")
    said = [*results["verdict"]["lines"], *(f"Note: {note}" for note in results["verdict"]["warnings"])]
    tables = [_accuracy_table(results), _cost_table(results)]
    blocks = [
        "\n".join(textwrap.fill(line, 110, subsequent_indent="  ", break_on_hyphens=False) for line in said),
        _setting(results),
        *("\n".join(aligned(table)) for table in tables),
        textwrap.fill(_legend(results), 110),
        *results["verdict"].get("commands", []),
        results["verdict"].get("python", ""),
    ]
    return "\n\n".join(blocks)


def html_report(results: Json) -> str:
    differing = [item for item in results["items"] if len({reply["score"] for reply in item["replies"].values()}) > 1]
    return render_page(
        "tasks/report.html",
        results=results,
        setting=_setting(results),
        legend=_legend(results),
        accuracy_table=_accuracy_table(results),
        cost_table=_cost_table(results),
        tried_table=_tried_table(results),
        cost_plot=accuracy_against_cost(results),
        pass_plot=pass_at_k(results),
        num_differing=len(differing),
        shown=differing[:_MOST_SHOWN] or results["items"][:10],
    )
