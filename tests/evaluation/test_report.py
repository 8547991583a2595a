from itertools import combinations
from pathlib import Path

from lhts_hf.evaluation.plots import frontier, heat_map
from lhts_hf.evaluation.results import load_results
from lhts_hf.evaluation.verdict import verdict

RESULTS = Path(__file__).parents[1] / "fixtures/v1/results.json"


def model_with(*gains, name="model"):
    rows = [{"name": name, "gain": {"value": g, "standard_error": 1, "low": g - 2, "high": g + 2}} for g in gains]
    targets = [{"long_horizon_temperature": (5 + i) / 10, "samplers": [{}, row]} for i, row in enumerate(rows)]
    return {"trained_temperatures": [0.5, 1], "num_prompts": 100, "temperatures": targets}


def test_the_verdict_allows_for_the_number_of_rows():
    assert verdict(model_with(2.2))[0].endswith("than the best myopic temperature at T = 0.5.")
    assert "not shown" in verdict(model_with(2.2, 0, 0))[0]
    assert "not once the number of comparisons is allowed for" in verdict(model_with(2.2, 0, 0))[1]
    assert "within noise" in verdict(model_with(2.2, 0, 0))[2]
    assert "3 comparisons (Bonferroni)" in verdict(model_with(2.2, 0, 0))[4]
    assert "further from" in verdict(model_with(-4))[0]
    assert "too loose to tell" in verdict(model_with(-4, name="model, 4 particles"))[1]
    assert "untrained" in verdict({**model_with(0), "trained_temperatures": None})[0]


def test_the_headline_tells_the_whole_result():
    model = model_with(4, -4, 0)
    ending = "at T = 0.5, but further from it at T = 0.6, and not shown to beat it at T = 0.7."
    assert verdict(model)[0].endswith(ending)
    model["trained_temperatures"] = [0.6, 1]
    model["temperatures"][0]["samplers"][1]["excess_repetition_4"] = {"value": 0.2, "low": 0.1, "high": 0.3}
    assert "The gain at T = 0.5 is outside the trained range. The gain at T = 0.5 comes with more" in verdict(model)[0]


def test_plots_show_the_particles_and_no_label_covers_another():
    model = load_results(RESULTS)["models"][0]
    target = model["temperatures"][0]
    target["samplers"][2:] = [{**target["samplers"][1], "name": "myopic, 8 particles"}]  # on top of the model's point
    model["temperatures"] = [target]
    model["heat_map"] = [
        c for c in model["heat_map"] if c["long_horizon_temperature"] == target["long_horizon_temperature"]
    ]
    figure = frontier(model)
    assert "myopic, 8 particles" in [text.get_text() for text in figure.legends[0].get_texts()]
    assert heat_map(model).axes[0].get_yticklabels()[-1].get_text() == "myopic,\n8 particles"
    boxes = [text.get_window_extent() for axes in figure.axes for text in axes.texts]
    assert len(boxes) > 4
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
