"""The `repetition` metric as an `evaluate` module."""

import evaluate

from lhts_hf.evaluation.metrics import Tokens, repetition
from lhts_hf.evaluation.text_module import as_tokens, describe


class Repetition(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return describe(str(repetition.__doc__))

    def _compute(self, predictions: list[Tokens], n: int = 4) -> dict[str, float]:
        return {"repetition": repetition(as_tokens(predictions), n)}
