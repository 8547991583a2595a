"""What `LHTSTrainer` refuses once accelerate has read its own configuration, and why a loss was not finite."""

import os

from torch import Tensor
from transformers import Trainer

from .plan import Plan


def check_setup(trainer: Trainer, plan: Plan) -> None:
    is_sharded = trainer.is_fsdp_enabled
    if trainer.is_deepspeed_enabled or (is_sharded and not trainer.accelerator.is_fsdp2):
        raise ValueError("DeepSpeed and FSDP1 are not supported. Use DDP, or FSDP with `fsdp_version: 2`.")
    if (plan.args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true") and not is_sharded:
        raise ValueError("`fsdp` was asked for, but accelerate would run without sharding. FSDP needs GPUs.")
    if is_sharded and plan.model.config.kind == "adapter":
        raise ValueError("FSDP with LoRA is not supported, as the reference stays whole on each device. Use DDP.")
    if is_sharded and (plan.choice.source.on_policy or plan.args.fresh_pools):
        raise ValueError(
            '`sample_source="model"` and `fresh_pools` cannot sample from sharded weights. Use DDP, or stored '
            '"particles".'
        )
    if trainer.optimizer is not None:
        known = {weight for group in trainer.optimizer.param_groups for weight in group["params"]}
        if any(weight.requires_grad and weight not in known for weight in plan.model.parameters()):
            raise ValueError(
                "The optimizer in `optimizers` lacks some trained weights, such as those that the trainer adds. "
                "Pass `optimizer_cls_and_kwargs` instead."
            )


def check_temperatures(temperatures: Tensor, plan: Plan) -> None:
    """Refuse a stream's row whose own temperature the run has no baselines for."""
    low, high = plan.schedule.low, plan.schedule.high
    if temperatures.min() < low - 1e-5 or temperatures.max() > high + 1e-5:
        raise ValueError(
            f"A row's `long_horizon_temperature` is outside {low:g} to {high:g}. Set `temperatures` or "
            "`temperature_range` to cover the values in the data."
        )


def explain_non_finite(plan: Plan, step: int, log_normalizers: Tensor, importance: Tensor) -> str:
    if not log_normalizers.isfinite().all():
        cause = "The base model's own predictions are not finite: check its weights, and prefer `bf16` to `fp16`."
    elif not importance.isfinite().all():
        cause = f"The importance weights overflowed: lower `log_weight_clip` ({plan.args.log_weight_clip:g})."
    else:
        cause = f"The likely cause is too high a `learning_rate` ({plan.args.learning_rate:g}), or `fp16`."
    return f"The loss is not finite at step {step}. {cause} Saved checkpoints are intact."
