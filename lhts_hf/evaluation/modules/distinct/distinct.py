"""The `distinct` metric as an `evaluate` module."""

import evaluate

from lhts_hf.evaluation.metrics import Tokens, distinct
from lhts_hf.evaluation.text_module import as_tokens, describe


class Distinct(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return describe(str(distinct.__doc__))

    def _compute(self, predictions: list[Tokens], n: int = 2) -> dict[str, float]:
        return {"distinct": distinct(as_tokens(predictions), n)}
