"""The paper's Figure 4 on lhts-text8: are both temperatures likelier and more varied than myopic temperature 0.1?

The second setting is inside the trained range, and the third is the paper's.
"""

from pathlib import Path

import torch
from algorithm_1 import CELL_SAMPLES, measure
from plot_algorithm_1 import text_cells

from lhts_hf import LHTSForCausalLM

RELEASE = Path(__file__).parents[2] / "model_cards/lhts-text8"


def main() -> None:
    model = LHTSForCausalLM.from_pretrained(RELEASE)
    torch.manual_seed(0)
    print("| T | myopic | log p | distinct 8-grams | rep-4 |")
    for long_horizon, myopic in ((1.0, 0.1), (0.9, 0.5), (0.1, 0.3)):  # at T = 1 the model is p
        print(f"| {long_horizon} | {myopic} | {text_cells(measure(model, long_horizon, myopic, CELL_SAMPLES))} |")


if __name__ == "__main__":
    main()
