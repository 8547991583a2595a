"""What an export reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ..core.intervals import show
from .commands import Usage
from .measuring import MEASURED_REPLIES, Distances


class Written(NamedTuple):
    """The measurements and the instructions that a target's writer returns."""

    usage: Callable[[Path], Usage]  # from the folder's path
    distances: Distances
    notes: list[str]
    distances_in_llama_cpp: Distances | None = None

    def paragraphs(self, reply_length: int) -> list[str]:
        own, myopic = (show(distance, 3) for distance in self.distances)
        found = [
            f"It is {own} nats a reply from the trained model, where myopic temperature is {myopic} (KL divergence in "
            f"torch, with 95% intervals, over {MEASURED_REPLIES} replies of up to {reply_length} tokens)."
        ]
        if self.distances_in_llama_cpp:
            own, myopic = (show(distance, 3) for distance in self.distances_in_llama_cpp)
            found.append(
                f"In llama.cpp, on the GGUF base, it is {own} with the adapter and {myopic} without. Both figures "
                "include what quantizing the base loses."
            )
        return [*found, *self.notes]


@dataclass(frozen=True)
class Export:
    """What `export_model` wrote. Printed, it is the report of `lhts export`.

    Attributes:
        size: of all its files, in bytes.
        commands: the shell commands or the Python that run it.
        temperature: the ordinary temperature to sample it at.
        distances: how far `export` and `myopic` temperature are from the trained model, as KL divergences in nats a
            reply. Each has a `value`, and a 95% interval from `low` to `high`. None for a checkpoint, which is exact.
        distances_in_llama_cpp: the same on `base_gguf`, if that was given.
        notes: the rest of the report, in sentences.
    """

    folder: Path
    target: str
    size: int
    commands: str
    long_horizon_temperature: float | None = None
    temperature: float = 1.0
    distances: Distances | None = None
    distances_in_llama_cpp: Distances | None = None
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        heading = f"Exported to {self.folder} ({tqdm.format_sizeof(self.size, 'B')})."
        return "\n".join([heading, *self.notes, "", self.commands])
