"""The arguments of `LHTSTrainer`. Stored training_args.bin files name this module, so it must not move."""

from dataclasses import dataclass

import torch
from transformers import TrainingArguments, is_torch_xla_available

from ..options import option
from .options import LHTSOptions, Unset

_REFUSED = {
    "label_smoothing_factor": "it would change the target",
    "neftune_noise_alpha": "it would add noise to the reference and to the temperature prefix",
    "use_liger_kernel": "the loss already runs in chunks, with its own formula",
    "auto_find_batch_size": "a retried step would be counted twice in the baselines. Lower the batch size yourself",
    "enable_jit_checkpoint": "the trainer already saves on SIGTERM and Ctrl-C",
    "deepspeed": "only DDP and FSDP2 are supported",
    "parallelism_config": "only DDP and FSDP2 are supported",
}


def use_cpu_if_alone(args: TrainingArguments) -> None:
    """Set `use_cpu` on a machine with no accelerator. Without it, a launcher's processes do not find each other."""
    args.use_cpu = args.use_cpu or not (torch.accelerator.is_available() or is_torch_xla_available())


@dataclass
class LHTSTrainingArguments(LHTSOptions, TrainingArguments):
    """Holds the settings of `LHTSTrainer`, which are all those of `TrainingArguments` and those of LHTS.

    The target is set by `temperatures` or `temperature_range`, `horizon`, `length_policy` and `neutral_repeats`. The
    loss is set by `sample_source` and `estimator`, and `algorithm_1=True` gives exactly the paper's. Several defaults
    depend on the sample source, so they are filled in when that is known, which may be when the trainer sees the data.
    Each setting is described by its field's help text, and is also a flag of `lhts train`.

    Raises:
        ValueError: If a value is out of range, or a setting of `TrainingArguments` would change the loss.

    Example:
        >>> from lhts_hf import LHTSTrainingArguments
        >>> args = LHTSTrainingArguments("outputs/lhts", sample_source="model", temperature_range=[0.5, 1.0])
        >>> print(args.horizon, args.samples_per_prompt)
        16 4
        >>> paper = LHTSTrainingArguments("outputs/paper", algorithm_1=True, temperatures=[0.9, 0.95], horizon=8)
        >>> print(paper.estimator, paper.length_policy)
        paper exact
    """

    learning_rate: float | None = option(  # type: ignore[assignment]
        None, "The peak learning rate. By default it is 1e-4, and with LoRA it depends on the sample source."
    )
    per_device_train_batch_size: int = option(
        Unset(8),
        "How many rows or prompts a batch has. The default is 64 on the base model's samples.",
    )

    def __post_init__(self) -> None:
        self.check_lhts_options()
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise ValueError(f"`{name}` is not supported: {reason}. Remove it.")
        if not self.average_tokens_across_devices:
            raise ValueError(
                "`average_tokens_across_devices=False` is not supported: dividing by each process's own token count "
                "would change the target. Remove it."
            )
        use_cpu_if_alone(self)
        super().__post_init__()
