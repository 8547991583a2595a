"""What the ELBO's figures say of one model, in plain words."""

from scipy.stats import t as student_t

from ..files import Json
from ..hub.card import show


def _reading(row: Json, threshold: float) -> int:
    """1 for a clear gain, -1 for a clear loss, else 0."""
    gain = row["gain"]
    return 0 if abs(gain["value"]) <= threshold * gain["standard_error"] else 1 if gain["value"] > 0 else -1


def _sentence(row: Json, threshold: float) -> str:
    reading = _reading(row, threshold)
    if reading < 0 and row["name"] != "model":
        return f"{row['name']} {show(row['gain'])} nats, a lower bound that is too loose to tell"
    words = {1: "a clear gain", 0: "within noise", -1: "a clear loss"}[reading]
    excess = row.get("excess_repetition_4")
    repeats = f", but with {show(excess, 3)} excess rep-4" if reading > 0 and excess and excess["low"] > 0 else ""
    return f"{row['name']} {show(row['gain'])} nats, {words}{repeats}"


def verdict(model: Json) -> list[str]:
    """A headline, and a line for each T. A gain is clear only if it allows for the number of rows (Bonferroni)."""
    is_trained = bool(model["trained_temperatures"])
    rows = {
        target["long_horizon_temperature"]: [
            row for row in target["samplers"][1:] if row["gain"] and (is_trained or row["name"] != "model")
        ]
        for target in model["temperatures"]
    }
    count = sum(map(len, rows.values()))
    if not count:
        return ["This model is untrained, so it is myopic temperature. Train it, or pass --num_particles."]
    threshold = float(student_t.ppf(1 - 0.025 / count, model["num_prompts"] - 1))

    def headline(subject: str, verb: str, is_model: bool) -> str:
        own = [(value, row) for value, found in rows.items() for row in found if (row["name"] == "model") == is_model]
        wins = ", ".join(dict.fromkeys(f"{value:g}" for value, row in own if _reading(row, threshold) > 0))
        if own and all(_reading(row, threshold) < 0 for _, row in own) and is_model:
            return f"{subject} {verb} further from the target than the best myopic temperature."
        if not own:
            return ""
        if wins:
            return f"{subject} {verb} closer to the target than the best myopic temperature at T = {wins}."
        return (
            f"{subject} {verb} not shown to beat the best myopic temperature on these {model['num_prompts']} prompts."
        )

    headlines = f"{headline('The model', 'is', True)} {headline('Particles', 'are', False)}".strip()
    lines = [
        f"At T = {value:g}: {'; '.join(_sentence(r, threshold) for r in own)}." for value, own in rows.items() if own
    ]
    return [
        headlines,
        *lines,
        "Closer to the target need not mean better answers. To measure those, run lhts evaluate task.",
    ]
