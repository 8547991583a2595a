"""The sample sources: where a run's completions come from, and the defaults that suit each. This imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SampleSource:
    """One value of `sample_source`. Python and `lhts train` both take their defaults from here."""

    name: str
    summary: str  # completes "Training on ..."
    samples: bool = True  # it writes the completions, and reads only prompts from the data
    tempered: bool = True  # those are drawn at the row's T, and so are no samples of p
    on_policy: bool = False  # they are drawn from the model as it learns
    pooled: bool = False  # they are weighted pools of particles
    coarse: bool = False  # a range of T is drawn at a few steps, so that prompts share their opening
    horizon: int = 3
    temperature_range: tuple[float, float] = (0.7, 1.1)
    samples_per_prompt: int = 1
    lora_learning_rate: float = 1.5e-3


CORPUS = SampleSource(
    "corpus", "the data's own text and answers, as if the base model had written them", samples=False, tempered=False
)
REFERENCE = SampleSource("reference", "samples of the base model", tempered=False)
MYOPIC = SampleSource("myopic", "samples of the base model at ordinary temperature")
MODEL = SampleSource(
    "model",
    "the model's own samples",
    on_policy=True,
    coarse=True,
    horizon=16,
    temperature_range=(0.5, 1.0),
    samples_per_prompt=4,
    lora_learning_rate=6e-4,
)
PARTICLES = SampleSource(
    "particles",
    "weighted pools of particles",
    pooled=True,
    coarse=True,
    temperature_range=(0.5, 1.0),
    lora_learning_rate=6e-4,
)
SOURCES = {source.name: source for source in (CORPUS, REFERENCE, MYOPIC, MODEL, PARTICLES)}
