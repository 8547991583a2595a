"""The trainer, which connects the data, the sample source and the loss to transformers' `Trainer`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.utils import broadcast_object_list
from peft import LoraConfig
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerState, set_seed
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, align_special_tokens, has_length
from transformers.utils import SAFE_WEIGHTS_NAME

from ..data.preparing import collate
from ..data.tokenizing import TEMPERATURE
from ..files import Json
from ..hf.checkpoints import embed_base, own_tokenizer
from ..hf.export_limits import export_remark
from ..hf.tokenizers import check_tokenizer
from ..hub.card import LASTING, render_card
from ..hub.guard import Name
from ..hub.pushing import check_works_without_base
from ..inference.rewards import load_reward
from ..model.loading import ModelOrName, find_tokenizer
from .arguments import LHTSTrainingArguments
from .batch_maker import BatchMaker
from .batches import Batch, Collated
from .calibration import calibrate
from .checks import check_setup, check_sharded_metric, check_temperatures, chooses_by, explain_non_finite
from .durable import DurableTrainer, check_arguments
from .extra_columns import TOKEN_INPUTS, CarryingCollator
from .held_out import HeldOutElbo
from .model_setup import as_lhts_model, disable_dropout, fuse_activations, prepare_model, set_lookahead
from .monitor import Monitor
from .objective import Objective
from .openings import find_foreign_opening, vary_openings
from .plan import Plan, RowRules
from .pool_rows import POOL_COLUMNS
from .resuming import forget_best_metric, hash_rows
from .run_record import describe_run, earlier_costs, resumed_settings, saved_config, settings_of

logger = logging.getLogger(__name__)

# These keep the random numbers of training apart from those of evaluation.
_TRAINING = 0
_EVALUATION = 1
_FULL_LEARNING_RATE = 1e-4


class _Hooks(TrainerCallback):
    def __init__(self, at_beginning: Callable[[], None], after_step: Callable[[], None]) -> None:
        self.at_beginning = at_beginning
        self.after_step = after_step

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.at_beginning()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.after_step()


class LHTSTrainer(DurableTrainer):
    """Finetunes a model so that one sample of it follows p^(1/T), where p is the model as it was before training.

    This is a `transformers.Trainer`, so callbacks, checkpoints, `push_to_hub` and `accelerate launch` work as usual.
    The kind of data chooses where the replies come from, unless `args.sample_source` says. `compute_loss` gives the
    paper's formula. The model is changed in place, and afterwards takes `long_horizon_temperature` in `generate`.

    Args:
        model: An `LHTSForCausalLM`. A stock causal LM, a trained `PeftModel`, or the name of either is wrapped in one.
        args: An `LHTSTrainingArguments`.
        data_collator: A function that pads tokenized rows into a batch. The default pads on the right.
        train_dataset: Rows of `text`, of `prompt` with or without `completion`, of `messages`, or of `input_ids` with
            optional `labels`. It may also be the rows with a `pool` that `lhts generate` writes. With no data, the
            trainer samples from the base model.
        eval_dataset: Rows of the same kinds, or a dict of such data sets. `eval_loss` is minus the tempered ELBO of the
            model's replies to their prompts, and `eval_elbo_gain` is its gain over myopic sampling.
        processing_class: The tokenizer. By default it is the model's own. Rows of `input_ids` need none.
        ref_model: The reference p, if that is not the model's starting point. It cannot be used with LoRA.
        peft_config: A `peft.LoraConfig`. Without one, all weights are trained.
        reward: A function `reward(text, finished)` or its "file.py:name". It gives each reply a log weight, and the
            model is then trained on pools of particles whose target includes it.
        kwargs: The other arguments of `Trainer`, such as `callbacks`.

    Attributes:
        plan: What the run trains on. `plan.source` names its sample source.
        schedule: The temperatures that it trains for, which lie from `schedule.low` to `schedule.high`.
        tokens_trained: How many tokens it has trained on, over all resumes. A token that replies share counts once.

    Example:
        >>> from peft import LoraConfig
        >>> from lhts_hf import LHTSTrainer, LHTSTrainingArguments
        >>> prompts = [{"prompt": "The best way to"}, {"prompt": "Once upon a"}]
        >>> args = LHTSTrainingArguments("outputs/lhts", max_steps=2, max_new_tokens=4, length_policy="exact")
        >>> lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
        >>> trainer = LHTSTrainer("openai-community/gpt2", args, train_dataset=prompts, peft_config=lora)
        >>> output = trainer.train()
        >>> trainer.save_model()
        >>> print(trainer.plan.source, trainer.model.config.trained_temperatures)
        model [0.5, 1.0]
    """

    loss_is_scaled_for_ga = True
    train_dataset: Any
    eval_dataset: Any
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
        reward: str | Callable[..., float] | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or LHTSTrainingArguments()
        check_arguments(args, LHTSTrainingArguments, model)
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

        self.plan = Plan(args, model, tokenizer, train_dataset, load_reward(reward))
        self._given_eval_dataset = eval_dataset
        eval_dataset = self.plan.tokenized(eval_dataset)
        source = self.plan.choice.source
        self._was_untrained = model.config.kind == "untrained"
        prepare_model(model, ref_model, peft_config, args.lookahead_rank, source, args.scaled_adapter)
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
        collator = CarryingCollator(data_collator or collate)
        super().__init__(model, args, collator, self.plan.rows, eval_dataset, tokenizer, **kwargs)
        self._fit_rules_to_model()
        self._follow_plan()
        self._eval_objective: Objective | None = None
        self._eval_rows = 0
        self._eval_elbos: list[Tensor] = []
        self._resumed_eval_loss: str | None = None  # This is what a resumed run's best metric measured.
        self.tokens_trained = 0
        self._earlier_runs = earlier_costs(model.config)
        self.add_callback(_Hooks(self._check_best_metric, self._commit_step))

    def _fit_rules_to_model(self) -> None:
        """Try the base model on the data, now that it is on its device. All processes take the first one's result."""
        plan = self.plan
        rules = plan.rules
        if self.is_world_process_zero():
            rules = RowRules(foreign_opening=find_foreign_opening(plan), string_length=plan.find_string_length())
        (plan.rules,) = broadcast_object_list([rules])
        if plan.rules.string_length:
            self._read_rows(plan.rules)
            plan.settle({})

    def _read_rows(self, rules: RowRules) -> None:
        self.plan.read_rows(rules)
        self.eval_dataset = self.plan.tokenized(self._given_eval_dataset)

    def _follow_plan(self) -> None:
        """Build everything that depends on the sample source and its defaults."""
        check_setup(self, self.plan)
        self.model.config.length_policy = self.plan.length_policy
        self.train_dataset = self.plan.rows
        self.schedule = self.plan.schedule
        self._train_batch_size = self.args.train_batch_size
        self._batches = BatchMaker.of(self.plan)
        self._objective = Objective(self.args, self._batches.source, self._batches.scorer, normalize=True)
        self._batches.estimator = self._objective.estimator
        self._monitor = Monitor(self.schedule.centers)
        self._held_out = HeldOutElbo(self.plan, self._batches, (self.args.seed, _EVALUATION, 0), self._say)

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

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        """Create the optimizer as `Trainer` does, with a parameter group for the prefix if it has its own rate.

        The prefix adds (1 - T) * v, and 1 - T is small in a narrow range of temperatures. Under Adam, dividing the rate
        by its largest size gives the same steps as scaling the input to reach 1, and stored weights keep their meaning.

        Args:
            model: The model as accelerate has wrapped it. By default it is the trainer's own.
        """
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(model)
        rate = self.plan.prefix_learning_rate
        vector = self.model.temperature_prefix.vector
        holders = [group for group in optimizer.param_groups if any(weight is vector for weight in group["params"])]
        if is_new and rate is not None and holders:
            holders[0]["params"] = [weight for weight in holders[0]["params"] if weight is not vector]
            reach = max(abs(1 - self.schedule.low), abs(1 - self.schedule.high)) or 1
            optimizer.add_param_group({**holders[0], "params": [vector], "lr": rate / reach, "weight_decay": 0.0})
        return optimizer

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train the model, with the arguments of `Trainer.train`.

        `resume_from_checkpoint` is a checkpoint's folder, or True for the last one in `output_dir`. A resumed run
        ends with the same weights as an unbroken one.
        """
        try:
            return super().train(*args, **kwargs)
        finally:  # accelerate leaves autocast on `forward`, which would round the logits of later calls
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    # Batches

    def _places(self, collated: list[Collated], last_rows: int = 0) -> tuple[list[int], int]:
        """Return where each of this process's batches begins among the rows of all processes, and their number.

        With `last_rows`, the processes' last batches hold only that many rows together, and the rest is filling.
        """
        sizes = torch.zeros(len(collated), self.accelerator.num_processes, dtype=torch.long)
        sizes[:, self.accelerator.process_index] = torch.tensor([len(inputs["input_ids"]) for inputs in collated])
        sizes = self._sum_over_processes(sizes)
        total = int(sizes[:-1].sum()) + (last_rows or int(sizes[-1].sum()))
        firsts = (sizes.flatten().cumsum(0).view_as(sizes) - sizes)[:, self.accelerator.process_index]
        return firsts.tolist(), total

    def _step_batches(self, collated: list[Collated]) -> list[Batch]:
        """Make the batches for this process's share of an optimizer step."""
        key = (self.args.seed, _TRAINING, self.state.global_step)
        firsts, total = self._places(collated, self._last_rows())
        batches = []
        with self.accelerator.autocast():
            self._calibrate()
            for inputs, first in zip(collated, firsts, strict=True):
                inputs = vary_openings(self.plan, self._batches.scorer.reference(), inputs, key, first)
                batches.append(self._batches.make(self._prepare_inputs(inputs), key, first, total - first))
        return batches

    def _make_batch(self, inputs: Collated, key: tuple[int, ...], earlier_rows: int = 0) -> Batch:
        """Make one batch from the rows as they were given, outside an optimizer step."""
        (first,), _ = self._places([inputs])
        with self.accelerator.autocast():
            self._calibrate()
            return self._batches.make(self._prepare_inputs(inputs), (self.args.seed, *key), earlier_rows + first)

    def _calibrate(self) -> None:
        """Fix the length costs, on the prompts of the first rows of the training data."""
        config = self.model.config
        if config.length_policy == "neutral" and not config.length_costs and self.plan.reads_length_costs:
            table = calibrate(self._batches, self.train_dataset, self.plan.run_rows, self._say)
            costs = torch.tensor(table["costs"], dtype=torch.float64)
            costs *= self.accelerator.process_index == 0  # every process takes the first one's values
            config.length_costs = {**table, "costs": self._sum_over_processes(costs).tolist()}

    def _token_counts(self, batches: list[Batch]) -> tuple[Tensor, int]:
        """Count over all processes the tokens that the loss is divided by, and the distinct tokens."""
        counts = [[float(batch.token_shares.double().sum()), batch.distinct_tokens] for batch in batches]
        weighted, distinct = self._sum_over_processes(torch.tensor(counts, dtype=torch.float64).sum(0))
        return weighted.clamp(min=1), int(distinct)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Collated], num_batches: int, device: torch.device
    ) -> tuple[list[Json], Tensor | None]:
        """Draw the temperatures and samples of one optimizer step, and count its tokens over all processes.

        The arguments are those of `Trainer`, which calls this at each step.
        """
        collated = list(islice(epoch_iterator, num_batches))
        if not collated:
            return [], None
        with self._signals.stopping_at_once() if self.state.global_step == 0 else nullcontext():
            batches = self._step_batches(collated)
            self._begin_step(batches)
        count, distinct = self._token_counts(batches)
        self.tokens_trained += distinct
        return [self._as_inputs(batch) for batch in batches], count

    def _last_rows(self) -> int:
        """At an epoch's end, return how many real rows the last batches hold before accelerate fills them up."""
        args = self.args
        is_filled = args.world_size > 1 and has_length(self.train_dataset) and not args.dataloader_drop_last
        if not (is_filled and self.accelerator.gradient_state.end_of_dataloader):
            return 0
        return len(self.train_dataset) % (args.train_batch_size * args.world_size)

    @staticmethod
    def _as_inputs(batch: Batch) -> Json:
        named = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "labels": batch.labels}
        return {**batch.extras, **named, TEMPERATURE: batch.temperatures, "lhts_batch": batch}

    def _begin_step(self, batches: list[Batch]) -> None:
        """Bring the running statistics up to date. At the first step, also record what the model is trained for."""
        check_temperatures(torch.cat([batch.temperatures for batch in batches]), self.plan)
        objective = self._objective
        with self.accelerator.autocast():
            if not objective.warm:
                objective.warm_up(batches, self._sum_over_processes)
                if self.model.config.trained_temperatures is None:
                    objective.calibrate_lookahead(batches, self._sum_over_processes)
                self._describe_run(self.state.global_step)
            if objective.counts_step_first:
                objective.count_step(batches, self._sum_over_processes)

    # The loss

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Json,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """Compute the LHTS loss of a batch, divided by the number of trained tokens in the whole optimizer step.

        With the paper's estimator, a sequence x at the temperature T has the loss

            -sum_i w_i * log q_T(x_i | x_<i) + beta * sum_i KL(p || q_T)
            w_i = exp(min((1/T - 1) * (log p(x_i, ..., x_(i+h-1) | x_<i) - b_i), c))

        where h is `horizon`, c is `log_weight_clip`, beta is `kl_beta`, and b_i is a running mean. The file
        training/objective.py lists the paper's Algorithm 1, follows it line by line, and marks what we add to it.

        Args:
            model: The model as accelerate has wrapped it.
            inputs: A batch. In training it holds `input_ids`, `attention_mask`, `labels` and
                `long_horizon_temperature`, with one row for each reply. With `remove_unused_columns=False` it holds
                the data's other columns too. A batch straight from the collator is also accepted.
            return_outputs: Whether to return the pair of the loss and a dict that holds it.
            num_items_in_batch: The number to divide by. By default it is this batch's count of trained tokens.
        """
        batch = inputs.get("lhts_batch")  # Line 3 of Algorithm 1 has drawn x and T.
        if batch is None:
            batch = self._make_batch(inputs, (_TRAINING, self.state.global_step))
            self._begin_step([batch])
        objective = self._eval_objective or self._objective
        with self.accelerator.autocast():
            scores = self._batches.scorer.scores(batch)  # These hold log p(x_i | x_<i).
        weights = objective.estimator.weights(scores)  # Lines 4, 5 and 7
        losses = model(_loss=lambda policy: objective.loss(policy, batch, scores, weights))  # Lines 8, 9 and 11
        if not losses.total.isfinite():
            step = self.state.global_step + 1
            raise FloatingPointError(explain_non_finite(self.plan, step, scores.log_normalizers, weights.importance))
        if model.training:
            if not objective.counts_step_first:
                objective.observe(scores, losses)  # Lines 6 and 10
            self._monitor.observe(scores.per_token(scores.bins), batch.token_shares, weights, losses)
        count = self._token_counts([batch])[0] if num_items_in_batch is None else num_items_in_batch
        loss = losses.total * (self.accelerator.num_processes / float(count))  # The processes' gradients are averaged.
        loss = loss.to(self.args.device)
        return (loss, {"loss": loss}) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        metrics = self._monitor.flush() if "loss" in logs else {}
        if not self._objective.measures_kl:
            metrics.pop("kl", None)
        super().log({**logs, **metrics}, start_time)

    # Evaluation

    @property
    def _eval_loss_kind(self) -> str:
        """What `eval_loss` measures. A sharded model cannot sample, so it reports the weighted training loss."""
        return "weighted" if self.is_fsdp_enabled or is_fsdp_managed_module(self.model) else "elbo"

    def _check_best_metric(self) -> None:
        if self._resumed_eval_loss not in (None, self._eval_loss_kind) and chooses_by(self, "loss"):
            forget_best_metric(self)
        self._resumed_eval_loss = None

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Evaluate with the same random numbers every time, so that the metrics depend only on the weights.

        The arguments are those of `Trainer`.
        """
        self._eval_rows = 0
        self._eval_elbos = []
        if self._eval_loss_kind == "weighted":  # its baselines are fitted afresh, to the first batch
            check_sharded_metric(self)
            self._eval_objective = Objective(self.args, self._batches.source, self._batches.scorer, normalize=False)
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._eval_objective = None
            if not self.is_in_train:
                self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        if not self._eval_elbos:
            return output
        own, myopic = torch.cat(self._eval_elbos).double().mean(0).tolist()
        metrics = {f"{metric_key_prefix}_loss": -own, f"{metric_key_prefix}_elbo_gain": own - myopic}
        return output._replace(metrics={**(output.metrics or {}), **metrics})

    @torch.no_grad()
    def prediction_step(
        self, model: torch.nn.Module, inputs: Json, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a batch's held-out loss, and if wanted the logits and labels of each row's first reply.

        The arguments are those of `Trainer`. The logits are those of q_T, and the rows include any start token.
        """
        earlier_rows = self._eval_rows
        (first_row,), rows = self._places([inputs])
        self._eval_rows += rows
        weighted = self._eval_objective
        if weighted is None:
            loss = self._elbo_loss(inputs, earlier_rows + first_row)
            if prediction_loss_only:
                return loss, None, None
        batch = self._make_batch(inputs, (_EVALUATION, 0), earlier_rows)
        if weighted is not None:
            if not weighted.warm:
                with self.accelerator.autocast():
                    weighted.warm_up([batch], self._sum_over_processes)
            loss = self.compute_loss(model, self._as_inputs(batch))
            if prediction_loss_only:
                return loss, None, None
        first = torch.searchsorted(batch.owners, batch.owners.unique())
        temperatures = batch.temperatures[first].tolist()
        output = model(batch.input_ids[first], batch.attention_mask[first], long_horizon_temperature=temperatures)
        return loss, output.logits, batch.labels[first]

    def _elbo_loss(self, inputs: Collated, first_row: int) -> Tensor:
        """Return minus a batch's mean ELBO. Each row's is kept too, so that rows that only fill it do not count."""
        with self.accelerator.autocast():
            self._calibrate()
            elbos = torch.stack(self._held_out.measure(inputs, first_row), 1).to(self.args.device)
        self._eval_elbos.append(self.accelerator.gather_for_metrics(elbos).cpu())
        return -elbos[:, 0].mean()

    # Saving, loading and uploading the model

    def _inputs(self) -> Sequence[Name]:
        return self.model.input_folders()

    def _prepare_upload(self, include_base: bool | None) -> bool:
        if include_base is None:
            include_base = self.args.include_base
        if include_base:
            embed_base(self.model)
        else:
            check_works_without_base(self.model.config)
        return include_base

    def _render_card(self, metadata: Json) -> str:
        config = self.model.config
        config.card = {**(config.card or {}), **metadata}
        return render_card(config, self.model.generation_config)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        if self.model.config.kind == "adapter":
            weights = load_file(Path(resume_from_checkpoint, SAFE_WEIGHTS_NAME))
        else:  # `from_pretrained` knows the names that some families are saved under
            weights = type(self.model).from_pretrained(resume_from_checkpoint).state_dict()
        self.model.load_state_dict(weights, strict=self.model.config.kind != "adapter")

    def _load_best_model(self) -> None:
        """Load the best checkpoint's weights, with what its card says about them."""
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))
        best = saved_config(Path(str(self.state.best_model_checkpoint))).get("card") or {}
        lasting = {key: value for key, value in (self.model.config.card or {}).items() if key in LASTING}
        self.model.config.card = {**best, **lasting}

    # What a checkpoint holds beyond the Trainer's own files

    def _costs(self) -> Json:
        return {"tokens": self.tokens_trained, "seconds": self._seconds_spent(), "earlier": self._earlier_runs}

    def _describe_run(self, steps: int) -> None:
        describe_run(self.plan, {"steps": steps, **self._costs(), "hardware": self._hardware()})

    def _run_record(self) -> Json:
        config = self.model.config
        fixed = {"base_model": config.base_model_checksums, "length_costs": config.length_costs}
        return {"settings": settings_of(self.plan), **fixed, "eval_loss": self._eval_loss_kind, **self._costs()}

    def _hash_data(self) -> str:
        """Hash the training data without the user's extra columns, which do not change what the trainer does."""
        rows = self.train_dataset
        read = (*TOKEN_INPUTS, *POOL_COLUMNS)
        if isinstance(rows, datasets.Dataset):
            return hash_rows(rows.select_columns([name for name in rows.column_names if name in read]))
        return hash_rows({name: row[name] for name in row if name in read} for row in rows)

    def _statistics(self) -> dict[str, Tensor]:
        return self._objective.state_dict()

    def _adopt_defaults(self, folder: Path, record: Json) -> None:
        resumed = resumed_settings(folder, record, self.plan)
        config = self.model.config
        opening = (config.start_token_id, config.empty_prompt)
        if (
            self._was_untrained
            and self.args.lookahead_rank is None
            and resumed["lookahead_rank"] != config.lookahead_rank
        ):
            set_lookahead(self.model, resumed["lookahead_rank"])
        if self._was_untrained and config.start_token_id is None:
            config.start_token_id = resumed["start_token_id"]
            config.empty_prompt_token_id = saved_config(folder).get("empty_prompt_token_id", 0)
        rules = RowRules(*(resumed[name] for name in RowRules._fields))
        if rules != self.plan.rules or opening != (config.start_token_id, config.empty_prompt):
            self._read_rows(rules)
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
        self._resumed_eval_loss = record.get("eval_loss", "weighted")
        self._objective.load_state_dict(statistics)
        self._describe_run(TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).global_step)
