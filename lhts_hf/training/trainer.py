"""`LHTSTrainer`."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import LoraConfig
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerState, set_seed
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import align_special_tokens

from ..data.preparing import as_dataset, collate, first_row, tokenize_dataset
from ..data.tokenizing import TEMPERATURE
from ..files import Json
from ..hub.card import LASTING
from ..hub.tokenizers_by_name import check_tokenizer, find_tokenizer, own_tokenizer
from ..lm.load_base import ModelOrName
from ..model import LHTSForCausalLM
from .arguments import LHTSTrainingArguments
from .batches import Batch, BatchMaker, Collated
from .calibration import calibrate
from .data_setup import check_pool_settings, choose_schedule, choose_source, plan_data
from .durable import check_arguments
from .model_files import LanguageModelTrainer
from .model_setup import as_lhts_model, disable_dropout, fuse_activations, prepare_model
from .monitor import Monitor
from .objective import Objective
from .options import UNRECORDED
from .pool_files import POOL, PoolSettings, vocabulary_digest
from .pools import FOLDER, POOL_COLUMNS, CollatorWithPools, PoolMaker, number_copies, pool_rows, pool_settings
from .score_cache import ScoreCache

# Separate streams of random numbers
_TRAINING = 0
_EVALUATION = 1
_STEPS_PER_SAMPLED_EPOCH = 100
_FULL_LEARNING_RATE = 1e-4


class _AfterOptimizerStep(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class LHTSTrainer(LanguageModelTrainer):
    """Finetunes a model toward p^(1/T), where p is the model as it was.

    Args:
        model: an `LHTSForCausalLM`, or a stock causal LM or a name, which is wrapped.
        args: an `LHTSTrainingArguments`.
        train_dataset: rows of `text`, `prompt` with or without `completion`, `messages`, or `input_ids` with optional
            `labels`, or the rows with a `pool` that `lhts generate` writes. With none, the trainer samples from the base model.
        eval_dataset: rows of the same kinds, or a dict of such data sets.
        processing_class: the tokenizer. Defaults to the model's own. Rows of `input_ids` need none.
        ref_model: p, if it is not the model's starting point. Not with LoRA.
        peft_config: a `peft.LoraConfig`. With none, all weights are trained.
        kwargs: other arguments of `Trainer`, such as `callbacks`.
    """

    loss_is_scaled_for_ga = True
    train_dataset: Any

    def __init__(
        self,
        model: ModelOrName,
        args: LHTSTrainingArguments | None = None,
        data_collator: Callable[..., Collated] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        ref_model: ModelOrName | None = None,
        peft_config: LoraConfig | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or LHTSTrainingArguments()
        check_arguments(args, LHTSTrainingArguments)
        for name in ("model_init", "compute_loss_func"):
            if kwargs.get(name) is not None:
                raise ValueError(f"`{name}` is not supported: LHTSTrainer fixes its reference and its loss. Remove it.")
        set_seed(args.seed)  # the adapter is drawn before `Trainer` seeds
        model = as_lhts_model(model, processing_class)
        expected = own_tokenizer(model)
        check_tokenizer(processing_class, expected)
        tokenizer = processing_class or expected
        if tokenizer is not None:  # `Trainer.train` does this too, but the rows are tokenized before that
            align_special_tokens(model, tokenizer)

        self.args = args
        self._vocabulary = vocabulary_digest(tokenizer)
        self._given_pools = pool_settings(train_dataset)
        if self._given_pools is not None:
            self._data = pool_rows(train_dataset, model, self._vocabulary)
        else:
            self._data = None if train_dataset is None else as_dataset(train_dataset)
        self._choice = choose_source(args, self._data)
        self.plan = plan_data(args, self._choice.source, model, tokenizer, None if self._given_pools else self._data)
        self._chat = False
        if self._data is None:
            rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size * _STEPS_PER_SAMPLED_EPOCH
            starts = [model.config.empty_prompt] * rows
            train_dataset = datasets.Dataset.from_dict({"input_ids": starts, "labels": starts})
        elif self._given_pools is not None:
            self._chat = self._given_pools.chat
            train_dataset = self._data if self._choice.source.pooled else self._data.remove_columns([POOL, TEMPERATURE])
        else:
            self._chat = bool(first_row(self._data).get("messages") and getattr(tokenizer, "chat_template", ""))
            train_dataset = self._tokenized(self._data, model, endless=True)
        eval_dataset = self._tokenized(eval_dataset, model)

        prepare_model(model, ref_model, peft_config, args.lookahead_rank)
        if args.disable_dropout:
            disable_dropout(model)
        for network in (model, model.reference().network):
            fuse_activations(network)
        if args.learning_rate is None:
            has_adapter = model.config.kind == "adapter"
            args.learning_rate = self._choice.source.lora_learning_rate if has_adapter else _FULL_LEARNING_RATE
        if self.args.accelerator_config.dispatch_batches is None:  # dispatching joins batches, whose widths differ
            self.args.accelerator_config.dispatch_batches = False
        collator = CollatorWithPools(data_collator or collate)
        super().__init__(model, args, collator, train_dataset, eval_dataset, tokenizer, **kwargs)
        self._set_up({})
        self._check_setup()
        self._eval_objective: Objective | None = None
        self._eval_rows = 0
        self.tokens_trained = 0  # over all resumes. A token that sampled replies share counts once.
        self._earlier_runs = self._spent_before()
        self.add_callback(_AfterOptimizerStep(self._commit_step))

    def _set_up(self, resumed: Json) -> None:
        """Build all that depends on the sample source and its defaults. `resumed` are a checkpoint's settings."""
        args = self.args
        config = self.model.config
        source = self._choice.source
        made = self._given_pools if source.pooled else None
        if made is not None:
            check_pool_settings(args, made)
            self.plan.max_new_tokens = made.max_new_tokens
        args.fill_defaults(source, resumed if made is None else asdict(made))
        config.length_policy = args.length_policy if made is None else made.length_policy
        self.plan.source = source.name
        self.train_dataset = number_copies(self.train_dataset, source.pooled)
        self.schedule = choose_schedule(args, source, self.train_dataset, resumed)
        self._batches = BatchMaker(self.model, self.schedule, source, args, self.plan.max_new_tokens)
        if source.pooled:
            settings = made or PoolSettings(
                model=config.base_model_name_or_path,
                vocabulary=self._vocabulary,
                chat=self._chat,
                long_horizon_temperature=1.0,
                num_particles=int(args.num_particles),
                length_policy=args.length_policy,
                neutral_repeats=int(args.neutral_repeats),
                max_new_tokens=self.plan.max_new_tokens,
            )
            folder = None if args.fresh_pools else Path(args.score_cache_dir or args.output_dir, FOLDER)
            self._batches.pool_maker = PoolMaker(self.model, settings, folder, args.mixed_precision)
        elif args.score_cache_dir is not None:
            self._batches.cache = ScoreCache(args.score_cache_dir, self.model.reference().network, args.mixed_precision)
        self._objective = Objective(args, self._batches, normalize=True)
        self._monitor = Monitor(self.schedule.centers)

    def _adopt_defaults(self, record: Json) -> None:
        record["settings"] = {**UNRECORDED, **record["settings"]}
        self._choice = choose_source(self.args, self._data, record["settings"])
        self._set_up(record["settings"])
        self._check_setup()

    def _before_training(self) -> None:
        source, reason, other = self._choice
        schedule = self.schedule
        temperatures = f"from {schedule.low:g} to {schedule.high:g}" if schedule.low < schedule.high else f"= {schedule.low:g}"
        horizon = f"{self.args.num_particles} particles" if source.pooled else f"horizon {self.args.horizon}"
        self._say(
            f'Training on {source.summary} (`sample_source="{source.name}"`; T {temperatures}, {horizon}), because '
            f"{reason}. {other}".strip()
        )

    def _say(self, text: str) -> None:
        if self.is_world_process_zero():
            print(text, flush=True)

    def _commit_step(self) -> None:
        self._objective.commit(self._sum_over_processes)
        self._monitor.commit(self._sum_over_processes)
        self._describe_run(self.state.global_step + 1)

    def _check_setup(self) -> None:
        """Refuse what can be seen only once accelerate has read its own configuration."""
        if self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2):
            raise ValueError("DeepSpeed and FSDP1 are not supported. Use DDP, or FSDP with `fsdp_version: 2`.")
        if (self.args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true") and not self.is_fsdp_enabled:
            raise ValueError("`fsdp` was asked for, but accelerate would run without sharding. FSDP needs GPUs.")
        if self.is_fsdp_enabled and self.model.config.kind == "adapter":
            raise ValueError("FSDP with LoRA is not supported, as the reference stays whole on each device. Use DDP.")
        if self.is_fsdp_enabled and (self._choice.source.on_policy or self.args.fresh_pools):
            raise ValueError(
                '`sample_source="model"` and `fresh_pools` cannot sample from sharded weights. Use DDP, or stored '
                '"particles".'
            )
        if self.optimizer is not None:
            known = {weight for group in self.optimizer.param_groups for weight in group["params"]}
            if any(weight.requires_grad and weight not in known for weight in self.model.parameters()):
                raise ValueError(
                    "The optimizer in `optimizers` lacks some trained weights, such as those that the trainer adds. "
                    "Pass `optimizer_cls_and_kwargs` instead."
                )

    def _tokenized(self, data: object, model: LHTSForCausalLM, endless: bool = False) -> Any:
        source = self._choice.source
        if data is None:
            return None
        if isinstance(data, dict):
            return {name: self._tokenized(part, model) for name, part in data.items()}
        if pool_settings(data) is not None:
            if not source.samples:
                raise ValueError("Pools are tempered already, so they cannot evaluate a run on a corpus. Give text.")
            return pool_rows(data, model, self._vocabulary)
        with self.args.main_process_first():
            return tokenize_dataset(as_dataset(data), self.plan.tokenize, endless)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *POOL_COLUMNS]))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        known = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if not (eval_dataset is None or isinstance(eval_dataset, str) or any(eval_dataset is part for part in known)):
            eval_dataset = self._tokenized(eval_dataset, self.model)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: object) -> DataLoader:
        return super().get_test_dataloader(self._tokenized(test_dataset, self.model))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:  # accelerate leaves autocast on `forward`, which would round the logits of later calls
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    # Batches

    def _make_batches(
        self, collated: list[Collated], key: tuple[int, ...], first_row: int = 0, last_rows: int = 0
    ) -> tuple[list[Batch], int]:
        """Batches for this process's share of a step, and the number of rows in the whole step.

        With `last_rows`, the processes' last batches hold only that many rows together, and the rest is filling.
        """
        collated = [self._prepare_inputs(inputs) for inputs in collated]
        sizes = torch.zeros(len(collated), self.accelerator.num_processes, dtype=torch.long)
        sizes[:, self.accelerator.process_index] = torch.tensor([len(inputs["input_ids"]) for inputs in collated])
        sizes = self._sum_over_processes(sizes)
        total = int(sizes[:-1].sum()) + (last_rows or int(sizes[-1].sum()))
        firsts = (sizes.flatten().cumsum(0).view_as(sizes) - sizes)[:, self.accelerator.process_index]
        with self.accelerator.autocast():
            self._calibrate()
            batches = [
                self._batches.make(inputs, (self.args.seed, *key), first_row + first, total - first)
                for inputs, first in zip(collated, firsts.tolist(), strict=True)
            ]
        return batches, total

    def _calibrate(self) -> None:
        """Fix the length costs, on the prompts of the first rows of the training data."""
        config = self.model.config
        if config.length_policy == "neutral" and not config.length_costs:
            table = calibrate(self._batches, self.train_dataset, self._say)
            costs = torch.tensor(table["costs"], dtype=torch.float64)
            costs *= self.accelerator.process_index == 0  # every process takes the first one's values
            config.length_costs = {**table, "costs": self._sum_over_processes(costs).tolist()}

    def _token_counts(self, batches: list[Batch]) -> tuple[Tensor, int]:
        """Over all processes: the tokens that the loss is divided by, and those that are distinct."""
        counts = [[float(batch.token_shares.double().sum()), batch.distinct_tokens] for batch in batches]
        weighted, distinct = self._sum_over_processes(torch.tensor(counts, dtype=torch.float64).sum(0))
        return weighted.clamp(min=1), int(distinct)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Collated], num_batches: int, device: torch.device
    ) -> tuple[list[Json], Tensor | None]:
        """Draw the temperatures and the samples of one optimizer step, and count its tokens over all processes."""
        collated = list(islice(epoch_iterator, num_batches))
        if not collated:
            return [], None
        # accelerate fills an epoch's last batches with rows from its start, which one process alone would not see.
        loader = self.accelerator.gradient_state
        last_rows = max(0, loader.remainder) if loader.end_of_dataloader else 0
        with self._signals.stopping_at_once() if self.state.global_step == 0 else nullcontext():
            batches, _ = self._make_batches(collated, (_TRAINING, self.state.global_step), last_rows=last_rows)
            self._begin_training(batches)
        count, distinct = self._token_counts(batches)
        self.tokens_trained += distinct
        return [self._as_inputs(batch) for batch in batches], count

    @staticmethod
    def _as_inputs(batch: Batch) -> Json:
        named = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "labels": batch.labels}
        return {**named, TEMPERATURE: batch.temperatures, "lhts_batch": batch}

    def _begin_training(self, batches: list[Batch]) -> None:
        """Before the first step: warm up the streaming state, and record in the model what it is trained for."""
        schedule = self.schedule
        for batch in batches:
            if batch.temperatures.min() < schedule.low - 1e-5 or batch.temperatures.max() > schedule.high + 1e-5:
                raise ValueError(
                    f"A row's `{TEMPERATURE}` is outside {schedule.low:g} to {schedule.high:g}. Set `temperatures` "
                    "or `temperature_range` to cover the values in the data."
                )
        if self._objective.warm:
            return
        with self.accelerator.autocast():
            hidden = self._objective.warm_up(batches, self._sum_over_processes).float()
        if self.model.lookahead is not None and self.model.config.trained_temperatures is None:
            sums = torch.stack([torch.ones_like(hidden).sum(0), hidden.sum(0), hidden.square().sum(0)])
            count, total, squares = self._sum_over_processes(sums)
            mean = total / count.clamp(min=1)
            std = (squares / count.clamp(min=1) - mean**2).clamp(min=0).sqrt()
            self.model.lookahead.calibrate(mean, std, self.model.reference().network.get_output_embeddings().weight)
        self._mark_trained()

    def _mark_trained(self) -> None:
        self.model.config.trained_temperatures = [self.schedule.low, self.schedule.high]
        self.model.config.horizon = self.plan.max_new_tokens if self._choice.source.pooled else int(self.args.horizon)
        if self.schedule.low == self.schedule.high:
            vars(self.model.generation_config)["long_horizon_temperature"] = self.schedule.low

    # The loss

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Json,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The LHTS loss of a batch, divided by the number of trained tokens in the whole optimizer step."""
        batch = inputs.get("lhts_batch")
        if batch is None:
            batch = self._make_batches([inputs], (_TRAINING, self.state.global_step))[0][0]
            self._begin_training([batch])
        objective = self._eval_objective or self._objective
        with self.accelerator.autocast():
            scores = self._batches.scores(batch)
        weights = objective.estimator.weights(scores)
        losses = model(_loss=lambda policy: objective.loss(policy, batch, scores, weights))
        if not losses.total.isfinite():
            raise FloatingPointError(self._explain_non_finite(scores.log_normalizers, weights.importance))
        if model.training:
            objective.observe(scores, losses)
            self._monitor.observe(scores.per_token(scores.bins), batch.token_shares, weights, losses)
        count = self._token_counts([batch])[0] if num_items_in_batch is None else num_items_in_batch
        loss = losses.total * (self.accelerator.num_processes / float(count))  # the processes' gradients are averaged
        return (loss, {"loss": loss}) if return_outputs else loss

    def _explain_non_finite(self, log_normalizers: Tensor, importance: Tensor) -> str:
        if not log_normalizers.isfinite().all():
            cause = "The base model's own predictions are not finite: check its weights, and prefer `bf16` to `fp16`."
        elif not importance.isfinite().all():
            cause = f"The importance weights overflowed: lower `log_weight_clip` ({self.args.log_weight_clip:g})."
        else:
            cause = f"The likely cause is too high a `learning_rate` ({self.args.learning_rate:g}), or `fp16`."
        return f"The loss is not finite at step {self.state.global_step + 1}. {cause} Saved checkpoints are intact."

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log({**logs, **self._monitor.flush()} if "loss" in logs else logs, start_time)

    # Evaluation

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate with baselines fitted to the first batch, so that `eval_loss` depends only on the weights."""
        self._eval_objective = Objective(self.args, self._batches, normalize=False)
        self._eval_rows = 0
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self._eval_objective = None
            if not self.is_in_train:
                self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    @torch.no_grad()
    def prediction_step(
        self, model: torch.nn.Module, inputs: Json, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The loss and, if wanted, q_T's logits and the labels, with start tokens, for each row's first reply."""
        (batch,), rows = self._make_batches([inputs], (_EVALUATION, 0), self._eval_rows)
        self._eval_rows += rows
        if self._eval_objective is not None and not self._eval_objective.warm:
            with self.accelerator.autocast():
                self._eval_objective.warm_up([batch], self._sum_over_processes)
        loss = self.compute_loss(model, self._as_inputs(batch))
        if prediction_loss_only:
            return loss, None, None
        first = torch.searchsorted(batch.owners, batch.owners.unique())
        temperatures = batch.temperatures[first].tolist()
        output = model(batch.input_ids[first], batch.attention_mask[first], long_horizon_temperature=temperatures)
        return loss, output.logits, batch.labels[first]

    # What a checkpoint holds beyond the Trainer's own files

    def _run_record(self) -> Json:
        config = self.model.config
        schedule = self.schedule
        own = ("num_particles", "fresh_pools") if self._choice.source.pooled else ()
        names = ("estimator", "horizon", "length_policy", "neutral_repeats", "samples_per_prompt", *own)
        settings = {
            "sample_source": self.plan.source,
            **{name: getattr(self.args, name) for name in names},
            **{name: getattr(config, name) for name in ("myopic_skip", "start_token_id", "adapter", "lookahead_rank")},
            "temperatures": [round(value, 5) for value in (schedule.low, *schedule.centers.tolist(), schedule.high)],
        }
        fixed = {"base_model": config.base_model_checksums, "length_costs": config.length_costs}
        return {"settings": settings, **fixed, **self._spent(), "earlier": self._earlier_runs}

    def _spent(self) -> dict[str, float]:
        return {"tokens": self.tokens_trained, "seconds": self._seconds_spent()}

    def _spent_before(self) -> dict[str, float] | None:
        """The steps, tokens and seconds of all the runs that trained this model before this one."""
        last = (self.model.config.card or {}).get("training")
        if last is None:
            return None
        return {name: last[name] + (last.get("earlier") or {}).get(name, 0) for name in ("steps", "tokens", "seconds")}

    def _describe_run(self, steps: int) -> None:
        """Record in the model what its card says of this run. What was measured on earlier weights is dropped."""
        config = self.model.config
        hardware = self._hardware()
        settings = {"estimator": self.args.estimator, "neutral_repeats": int(self.args.neutral_repeats)}
        run = {**settings, "sample_source": self.plan.source, "steps": steps, **self._spent(), "hardware": hardware}
        if self._earlier_runs is not None:
            run["earlier"] = self._earlier_runs
        lasting = {key: value for key, value in (config.card or {}).items() if key in LASTING}
        config.card = {**lasting, "training": run, "chat": self._chat}

    def _statistics(self) -> dict[str, Tensor]:
        return self._objective.state_dict()

    def _restore(self, folder: Path, record: Json, statistics: dict[str, Tensor]) -> None:
        own = self._run_record()
        if not set(own["base_model"]) & set(record.get("base_model", ())):
            raise ValueError(f"Wrong base model: {folder} was trained from other weights. Start from the same model.")
        self._check_settings(folder, record["settings"], own["settings"])
        check_tokenizer(self.processing_class, find_tokenizer((str(folder), None)))
        self.model.config.length_costs = record["length_costs"]
        self.tokens_trained = record["tokens"]
        self._seconds = record["seconds"]
        self._earlier_runs = record.get("earlier")
        self._objective.load_state_dict(statistics)
        self._mark_trained()
        self._describe_run(TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).global_step)
