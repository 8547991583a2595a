"""Bring the code and the card in each folder of model_cards/ up to date. The weights and the config are not touched."""

from pathlib import Path

from lhts_hf.lm.card import CARD_NAME, render_card
from lhts_hf.lm.checkpoints import copy_code
from lhts_hf.lm.configuration import LHTSConfig

if __name__ == "__main__":
    for folder in (Path(__file__).parents[1] / "model_cards").iterdir():
        for path in folder.glob("*.py"):
            path.unlink()
        copy_code(folder)
        (folder / CARD_NAME).write_text(render_card(LHTSConfig.from_pretrained(folder)), encoding="utf-8")
