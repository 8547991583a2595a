"""`LHTSDiffusionTrainingArguments`."""

from dataclasses import dataclass

from transformers import TrainingArguments

from .options import DiffusionOptions

_REFUSED = (
    *("fsdp", "deepspeed", "parallelism_config", "auto_find_batch_size", "enable_jit_checkpoint"),
    *("label_smoothing_factor", "neftune_noise_alpha", "use_liger_kernel"),
    *("do_eval", "eval_on_start", "load_best_model_at_end"),
)


@dataclass
class LHTSDiffusionTrainingArguments(DiffusionOptions, TrainingArguments):
    """`TrainingArguments` with the settings that docs/diffusion.md lists."""

    def __post_init__(self) -> None:
        self.check_diffusion_options()
        for name in _REFUSED:
            if getattr(self, name):
                raise ValueError(f"Diffusion training does not support `{name}`. Remove it.")
        if self.eval_strategy != "no":
            raise ValueError("Diffusion training has no `eval_strategy`. Run `lhts evaluate images` on a checkpoint.")
        super().__post_init__()
