"""The settings of diffusion training and evaluation. This imports no torch, so that `--help` can read it quickly."""

import math
from dataclasses import dataclass

from ...options import check_whole, one_temperature, option

DEFAULT_MODEL = "google/ddpm-cifar10-32"
_CACHE_HELP = "Where each image's ELBO is kept. By default in the Hugging Face cache."


@dataclass
class DiffusionOptions:
    long_horizon_temperature: float = option(0.99, "T of p(x)^(1/T) over the whole image, so small steps from 1 count.")
    log_weight_clip: float = option(0.5, "Log weights are clipped from above at this. inf turns clipping off.")
    ema_decay: float = option(0.9999, "The saved weights are a moving average, whose decay grows to this. 0 is none.")
    elbo_timesteps: int = option(8, "Network passes for each image's ELBO. The model's own number is exact.")
    score_cache_dir: str | None = option(None, _CACHE_HELP)
    overwrite_output_dir: bool = option(False, "Replace a run or a model that is already in output_dir.")

    def check_diffusion_options(self) -> None:
        self.long_horizon_temperature = one_temperature("long_horizon_temperature", self.long_horizon_temperature)
        check_whole("elbo_timesteps", self.elbo_timesteps, 2)
        if not self.log_weight_clip >= 0:
            raise ValueError(f"`log_weight_clip` must be 0 or more, not {self.log_weight_clip!r}.")
        if not 0 <= self.ema_decay < 1:
            raise ValueError(f"`ema_decay` must be at least 0 and below 1, not {self.ema_decay!r}.")


@dataclass
class ImageDataOptions:
    dataset: str | None = option(None, "A folder of images, Parquet, saved data or a Hub data set. Required.")
    dataset_split: str | None = option(None, "The split to read. By default train, or the only one.")
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    image_column: str | None = option(None, "The column of images, if there are several.")
    limit: int | None = option(None, "Use only this many first images.")

    def __post_init__(self) -> None:
        if not self.dataset:
            raise ValueError("--dataset is required: a folder of images, a Parquet file or a Hub data set.")
        check_whole("limit", self.limit, 1)


@dataclass
class MeasuringOptions(ImageDataOptions):
    timesteps: int = option(32, "Network passes for each image's ELBO. The model's own number is exact.")
    batch_size: int = option(16, "Images in one pass.")
    seed: int = option(0, "Seeds the timesteps and the noise, which all images share.")
    score_cache_dir: str | None = option(None, _CACHE_HELP)
    output: str | None = option(None, "The JSON file. The HTML report is written beside it.")
    overwrite: bool = option(False, "Replace those two files if they exist.")

    def __post_init__(self) -> None:
        super().__post_init__()
        least = {"timesteps": 2, "compare_timesteps": 2, "batch_size": 1, "seed": 0}
        for name, bound in {**least, "num_samples": 4, "num_inference_steps": 1}.items():
            check_whole(name, getattr(self, name, None), bound)


@dataclass
class ElboOptions(MeasuringOptions):
    """Each image's ELBO under a diffusion model, and their mean in bits a dimension."""

    model: str = option(DEFAULT_MODEL, "A DDPM pipeline: a Hub id or a folder.")
    compare_timesteps: int | None = option(None, "Also score with this many passes, and report how the ranks agree.")


@dataclass
class SampleOptions(MeasuringOptions):
    """Samples of diffusion models beside pseudo-temperature: Figures 2 and 3 and Table 2 of the paper."""

    model: list[str] | None = option(None, "Finetuned pipelines.")
    ref_model: str | None = option(None, "p. By default the base of the first --model, else the CIFAR-10 DDPM.")
    pseudo_temperatures: list[float] | None = option(None, "Scales of p's noise. By default 0.99, 0.985 and 0.98.")
    num_samples: int = option(64, "For each sampler. The paper has 50,000.")
    num_inference_steps: int | None = option(None, "By default all of the model's.")
    features: str = option("inception", "`inception` gives FID and needs torch-fidelity. Or an image encoder's name.")
    bf16: bool = option(False, "Sample under bf16 autocast. The ELBO stays in float32.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pseudo_temperatures = self.pseudo_temperatures or [0.99, 0.985, 0.98]
        if not all(0 <= value < math.inf for value in self.pseudo_temperatures):
            raise ValueError(f"`pseudo_temperatures` must be finite and 0 or more, not {self.pseudo_temperatures}.")
