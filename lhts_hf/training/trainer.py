"""`LHTSTrainer`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerState, set_seed
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import align_special_tokens, has_length

from ..data.preparing import collate
from ..data.tokenizing import TEMPERATURE
from ..files import Json
from ..hub.export_limits import export_remark
from ..hub.tokenizers_by_name import check_tokenizer, find_tokenizer, own_tokenizer
from ..lm.load_base import ModelOrName
from .arguments import LHTSTrainingArguments
from .batch_maker import BatchMaker
from .batches import Batch, Collated
from .calibration import calibrate
from .checks import check_setup, check_temperatures, explain_non_finite
from .durable import check_arguments
from .model_files import LanguageModelTrainer
from .model_setup import as_lhts_model, disable_dropout, fuse_activations, prepare_model, set_lookahead
from .monitor import Monitor
from .objective import Objective
from .plan import Plan
from .pool_rows import POOL_COLUMNS, CollatorWithPools
from .run_record import describe_run, earlier_costs, resumed_settings, settings_of

logger = logging.getLogger(__name__)

# Separate streams of random numbers
_TRAINING = 0
_EVALUATION = 1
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
            `labels`, or the rows with a `pool` that `lhts generate` writes. With none, the trainer samples from the
            base model.
        eval_dataset: rows of the same kinds, or a dict of such data sets.
        processing_class: the tokenizer. Defaults to the model's own. Rows of `input_ids` need none.
        ref_model: p, if it is not the model's starting point. Not with LoRA.
        peft_config: a `peft.LoraConfig`. With none, all weights are trained.
        kwargs: other arguments of `Trainer`, such as `callbacks`.
    """

    loss_is_scaled_for_ga = True
    train_dataset: Any
    _signature_columns: Any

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

        self.plan = Plan(args, model, tokenizer, train_dataset)
        eval_dataset = self.plan.tokenized(eval_dataset)
        source = self.plan.choice.source
        self._has_default_lookahead = args.lookahead_rank is None and model.config.kind == "untrained"
        prepare_model(model, ref_model, peft_config, args.lookahead_rank, source)
        if args.process_index == 0 and (remark := export_remark(model)):
            logger.warning(remark)
        if args.disable_dropout:
            disable_dropout(model)
        for network in (model, model.reference().network):
            fuse_activations(network)
        if args.learning_rate is None:
            args.learning_rate = source.lora_learning_rate if model.config.kind == "adapter" else _FULL_LEARNING_RATE
        accelerating: Any = args.accelerator_config
        if accelerating.dispatch_batches is None:  # dispatching joins batches, whose widths differ
            accelerating.dispatch_batches = False
        collator = CollatorWithPools(data_collator or collate)
        super().__init__(model, args, collator, self.plan.rows, eval_dataset, tokenizer, **kwargs)
        self._follow_plan()
        self._eval_objective: Objective | None = None
        self._eval_rows = 0
        self.tokens_trained = 0  # over all resumes. A token that sampled replies share counts once.
        self._earlier_runs = earlier_costs(model.config)
        self.add_callback(_AfterOptimizerStep(self._commit_step))

    def _follow_plan(self) -> None:
        """Build all that depends on the sample source and its defaults."""
        check_setup(self, self.plan)
        self.model.config.length_policy = self.plan.length_policy
        self.train_dataset = self.plan.rows
        self.schedule = self.plan.schedule
        self._train_batch_size = self.args.train_batch_size
        self._batches = BatchMaker.of(self.plan)
        self._objective = Objective(self.args, self._batches.source, self._batches.scorer, normalize=True)
        self._monitor = Monitor(self.schedule.centers)

    def _before_training(self) -> None:
        self._say(self.plan.announcement())

    def _say(self, text: str) -> None:
        if self.is_world_process_zero():
            print(text, flush=True)

    def _commit_step(self) -> None:
        self._objective.commit(self._sum_over_processes)
        self._monitor.commit(self._sum_over_processes)
        self._describe_run(self.state.global_step + 1)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *POOL_COLUMNS]))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        known = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if not (eval_dataset is None or isinstance(eval_dataset, str) or any(eval_dataset is part for part in known)):
            eval_dataset = self.plan.tokenized(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: object) -> DataLoader:
        return super().get_test_dataloader(self.plan.tokenized(test_dataset))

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
        if config.length_policy == "neutral" and not config.length_costs and self.plan.reads_length_costs:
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
        with self._signals.stopping_at_once() if self.state.global_step == 0 else nullcontext():
            batches, _ = self._make_batches(collated, (_TRAINING, self.state.global_step), last_rows=self._last_rows())
            self._begin_training(batches)
        count, distinct = self._token_counts(batches)
        self.tokens_trained += distinct
        return [self._as_inputs(batch) for batch in batches], count

    def _last_rows(self) -> int:
        """At an epoch's end, the rows that the processes' last batches hold before accelerate fills them up."""
        args = self.args
        is_filled = args.world_size > 1 and has_length(self.train_dataset) and not args.dataloader_drop_last
        if not (is_filled and self.accelerator.gradient_state.end_of_dataloader):
            return 0
        return len(self.train_dataset) % (args.train_batch_size * args.world_size)

    @staticmethod
    def _as_inputs(batch: Batch) -> Json:
        named = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "labels": batch.labels}
        return {**named, TEMPERATURE: batch.temperatures, "lhts_batch": batch}

    def _begin_training(self, batches: list[Batch]) -> None:
        """Before the first step: warm up the streaming state, and record in the model what it is trained for."""
        check_temperatures(torch.cat([batch.temperatures for batch in batches]), self.plan)
        if self._objective.warm:
            return
        with self.accelerator.autocast():
            self._objective.warm_up(batches, self._sum_over_processes)
            if self.model.config.trained_temperatures is None:
                self._objective.calibrate_lookahead(batches, self._sum_over_processes)
        self._describe_run(self.state.global_step)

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
            scores = self._batches.scorer.scores(batch)
        weights = objective.estimator.weights(scores)
        losses = model(_loss=lambda policy: objective.loss(policy, batch, scores, weights))
        if not losses.total.isfinite():
            step = self.state.global_step + 1
            raise FloatingPointError(explain_non_finite(self.plan, step, scores.log_normalizers, weights.importance))
        if model.training:
            objective.observe(scores, losses)
            self._monitor.observe(scores.per_token(scores.bins), batch.token_shares, weights, losses)
        count = self._token_counts([batch])[0] if num_items_in_batch is None else num_items_in_batch
        loss = losses.total * (self.accelerator.num_processes / float(count))  # the processes' gradients are averaged
        return (loss, {"loss": loss}) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics = self._monitor.flush() if "loss" in logs else {}
        if not self._objective.measures_kl:
            metrics.pop("kl", None)
        super().log({**logs, **metrics}, start_time)

    # Evaluation

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate with baselines fitted to the first batch, so that `eval_loss` depends only on the weights."""
        self._eval_objective = Objective(self.args, self._batches.source, self._batches.scorer, normalize=False)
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

    def _costs(self) -> Json:
        return {"tokens": self.tokens_trained, "seconds": self._seconds_spent(), "earlier": self._earlier_runs}

    def _describe_run(self, steps: int) -> None:
        describe_run(self.plan, {"steps": steps, **self._costs(), "hardware": self._hardware()})

    def _run_record(self) -> Json:
        config = self.model.config
        fixed = {"base_model": config.base_model_checksums, "length_costs": config.length_costs}
        return {"settings": settings_of(self.plan), **fixed, **self._costs()}

    def _statistics(self) -> dict[str, Tensor]:
        return self._objective.state_dict()

    def _adopt_defaults(self, folder: Path, record: Json) -> None:
        resumed = resumed_settings(folder, record, self.plan)
        if self._has_default_lookahead and resumed["lookahead_rank"] != self.model.config.lookahead_rank:
            set_lookahead(self.model, resumed["lookahead_rank"])
        self.plan.settle(resumed)
        record["settings"] = {name: value for name, value in resumed.items() if name in settings_of(self.plan)}
        self._follow_plan()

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
        self._describe_run(TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).global_step)
