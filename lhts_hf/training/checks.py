"""Refuse setups that cannot train, such as some of accelerate's, and explain a loss that is not finite."""

import os

from torch import Tensor
from transformers import Trainer

from ..model.memory import check_room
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
    if is_sharded:
        check_sharded_metric(trainer)
    if plan.reward is not None:
        _check_rewarded_run(trainer, plan)
    _check_rows_at_once(plan)
    if trainer.optimizer is not None:
        if plan.args.prefix_learning_rate is not None and not trainer.state.global_step:
            raise ValueError(
                "`prefix_learning_rate` would not apply to the optimizer in `optimizers`. Give `temperature_prefix` a "
                "parameter group of its own there, or pass `optimizer_cls_and_kwargs` instead."
            )
        known = {weight for group in trainer.optimizer.param_groups for weight in group["params"]}
        if any(weight.requires_grad and weight not in known for weight in plan.model.parameters()):
            raise ValueError(
                "The optimizer in `optimizers` lacks some trained weights, such as those that the trainer adds. "
                "Pass `optimizer_cls_and_kwargs` instead."
            )


def chooses_by(trainer: Trainer, metric: str) -> bool:
    """Say whether `metric_for_best_model` names this metric, on any of the trainer's held-out data sets."""
    parts = [f"{name}_" for name in trainer.eval_dataset] if isinstance(trainer.eval_dataset, dict) else [""]
    return (trainer.args.metric_for_best_model or "").removeprefix("eval_") in [part + metric for part in parts]


def check_sharded_metric(trainer: Trainer) -> None:
    if chooses_by(trainer, "loss") or chooses_by(trainer, "elbo_gain"):
        raise ValueError(
            "A model that FSDP has sharded cannot sample, so it has no `elbo_gain`, and its `eval_loss` is the "
            "weighted loss, which does not rank checkpoints. Use DDP, or remove `load_best_model_at_end` and "
            "`metric_for_best_model`, and compare the checkpoints with `lhts evaluate`."
        )


def _check_rewarded_run(trainer: Trainer, plan: Plan) -> None:
    if plan.tokenizer is None:
        raise ValueError("A reward reads text, so it needs a tokenizer. Pass it as `processing_class=`.")
    if plan.model.config.is_base_at_one and plan.schedule.low == plan.schedule.high == 1:
        raise ValueError("At T = 1 the adapter is off, so it cannot learn a reward. Train at another T, such as 0.7.")
    if chooses_by(trainer, "loss") or chooses_by(trainer, "elbo_gain"):
        raise ValueError(
            "`eval_loss` and `elbo_gain` leave the reward out, so they cannot choose this run's checkpoint. Remove "
            "`load_best_model_at_end` and `metric_for_best_model`."
        )


def _check_rows_at_once(plan: Plan) -> None:
    """Refuse more particles or replies for each prompt than the device's memory holds."""
    args = plan.args
    source = plan.choice.source
    if source.pooled and plan.given_pools is None:
        check_room(plan.model.reference(), args.train_batch_size, args.num_particles)
    elif args.is_given("samples_per_prompt"):
        try:
            check_room(plan.model.reference(), args.train_batch_size, args.samples_per_prompt)
        except ValueError:
            raise ValueError(
                f"`samples_per_prompt={args.samples_per_prompt}` does not fit in memory. Use fewer, such as 4, or a "
                "smaller batch."
            ) from None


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
