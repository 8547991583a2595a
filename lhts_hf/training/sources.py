"""The sample sources, which say where a run's replies come from and what defaults suit them. This imports no torch."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SampleSource:
    """Describes one value of `sample_source`. Python and `lhts train` both take their defaults from here.

    Attributes:
        name: The value of `sample_source`.
        summary: The words that complete "Training on ...".
        samples: Whether the trainer writes the replies, and reads only prompts from the data.
        tempered: Whether those replies are drawn at the row's T, and so are not samples of p.
        on_policy: Whether they are drawn from the model as it learns.
        pooled: Whether they are weighted pools of particles.
        compares_siblings: Whether the likely tokens of each step are run and compared.
        lookahead_rank: The default with LoRA. The other attributes are the defaults of the settings that they name.
    """

    name: str
    summary: str
    samples: bool = True
    tempered: bool = True
    on_policy: bool = False
    pooled: bool = False
    compares_siblings: bool = False

    horizon: int = 3
    temperature_range: tuple[float, float] = (0.7, 1.1)
    batch_size: int = 8
    samples_per_prompt: int = 1
    lora_learning_rate: float = 1.5e-3
    lookahead_rank: int = 64

    @property
    def is_far_sighted(self) -> bool:
        """Whether it learns from all or most of a reply at once, and not from a few tokens ahead."""
        return self.on_policy or self.pooled or self.compares_siblings


CORPUS = SampleSource(
    "corpus", "the data's own text and answers, as if the base model had written them", samples=False, tempered=False
)
REFERENCE = SampleSource("reference", "samples of the base model", tempered=False, batch_size=64)
MYOPIC = SampleSource("myopic", "samples of the base model at ordinary temperature", batch_size=64)
MODEL = SampleSource(
    "model",
    "the model's own samples",
    on_policy=True,
    horizon=16,
    temperature_range=(0.5, 1.0),
    samples_per_prompt=4,
    lora_learning_rate=7.5e-4,
    lookahead_rank=0,  # so that the result is a plain adapter
)
PARTICLES = replace(
    MODEL, name="particles", summary="weighted pools of particles", on_policy=False, pooled=True, samples_per_prompt=1
)
SIBLINGS = replace(
    MODEL,
    name="siblings",
    summary="comparisons between the likely tokens of each step",
    on_policy=False,
    compares_siblings=True,
    horizon=24,
)
SOURCES = {source.name: source for source in (CORPUS, REFERENCE, MYOPIC, MODEL, PARTICLES, SIBLINGS)}
