"""The settings saved with a checkpoint."""

from typing import Any, ClassVar, Literal

import transformers
from transformers.utils.versions import require_version

from ..files import check_version

FORMAT_VERSION = 3

# This is the first of a checkpoint's own files to run, and pip has checked nothing for it.
require_version("transformers>=5.25.1", "LHTS models run on transformers 5.25.1 to 5.27. Install one of those.")


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries, at any depth, in which libraries note where a model or its files were."""
    return {
        key: without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and str(key).endswith(("name_or_path", "_file", "cache_dir")))
    }


class LHTSConfig(transformers.PreTrainedConfig):
    """Holds what a checkpoint stores in config.json. The trainer fills it in, so it is rarely built by hand.

    Attributes:
        format_version: The version of the checkpoint's format. A newer one than this code knows is refused.
        text_config: The configuration of the wrapped network.
        start_token_id: A token that is put before every prompt to carry the temperature prefix, or None.
        empty_prompt_token_id: The token that stands in for an empty prompt, or None if the model has no BOS or EOS.
        myopic_skip: Whether the logits are divided by T.
        base_model_name_or_path: The Hub id or folder of the base model p.
        base_model_revision: The commit of p on the Hub.
        base_model_checksums: Hashes of p's weights, by which a wrong base model is refused.
        base_adapter: The name, revision and licence of a user's peft adapter that is part of p, or None.
        base_finetuned: Whether all weights were trained, so that p is a second model.
        adapter: The settings of the LoRA adapter that was trained, or None.
        lookahead_rank: The rank of the extra term before the output layer, which is 0 if there is none.
        lookahead_is_linear: Whether that term has no constant, so that it folds into an output layer with no bias.
        trained_temperatures: The lowest and highest T of the latest run, or None if the model is untrained.
        horizon: How many tokens each of that run's weights covered.
        length_policy: "neutral" or "exact", which says whether the target has a length cost.
        length_costs: The calibrated cost of a token, as lists of `temperatures` and their `costs`.
        card: What the model card says about the training run and its results.

    Example:
        >>> from lhts_hf import LHTSForCausalLM
        >>> config = LHTSForCausalLM.from_base("openai-community/gpt2").config
        >>> print(config.kind, config.myopic_skip, config.trained_temperatures)
        untrained True None
    """

    model_type = "lhts"
    sub_configs: ClassVar[dict[str, type]] = {"text_config": transformers.AutoConfig}
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]
    has_no_defaults_at_init = True

    format_version: int = FORMAT_VERSION
    text_config: Any = None
    start_token_id: int | None = None
    empty_prompt_token_id: int | None = 0
    myopic_skip: bool = True
    base_model_name_or_path: str | None = None
    base_model_revision: str | None = None
    base_model_checksums: list[str] | None = None
    base_adapter: dict[str, Any] | None = None
    base_finetuned: bool = False
    adapter: dict[str, Any] | None = None
    lookahead_rank: int = 0
    lookahead_is_linear: bool = False
    trained_temperatures: list[float] | None = None
    horizon: int | None = None
    length_policy: str = "neutral"
    length_costs: dict[str, list[float]] | None = None
    card: dict[str, Any] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        check_version(self.format_version, FORMAT_VERSION, "This checkpoint")
        if isinstance(self.text_config, dict):
            self.text_config = transformers.AutoConfig.for_model(**self.text_config)
        # The parent hands this setting down to `text_config`, which may belong to a live model.
        kwargs.setdefault("attn_implementation", getattr(self.text_config, "_attn_implementation", None))
        kwargs.setdefault("experts_implementation", getattr(self.text_config, "_experts_implementation", None))
        super().__post_init__(**kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        """Return what config.json holds. Only `base_model_name_or_path` may name a folder of this machine."""
        saved = super().to_diff_dict()
        if isinstance(saved.get("text_config"), dict):
            saved["text_config"] = without_paths(saved["text_config"])
        return saved

    @property
    def kind(self) -> Literal["untrained", "adapter", "full"]:
        """Whether nothing is trained, or an adapter on p, or all weights. In the last case p is a second model."""
        if self.adapter is not None:
            return "adapter"
        return "full" if self.base_finetuned else "untrained"

    @property
    def is_base_at_one(self) -> bool:
        """Whether q_T is exactly p at T = 1. It is unless all weights were trained, or an adapter that ignores T."""
        return self.kind != "full" and (self.adapter or {}).get("scaled", True)

    @property
    def start_tokens(self) -> list[int]:
        """The tokens that go before every prompt. There are none if the prefix sits on the prompt's first token."""
        return [] if self.start_token_id is None else [self.start_token_id]

    @property
    def empty_prompt(self) -> list[int]:
        """The one token that the model continues when it is given no text. It is empty if there is no BOS or EOS."""
        return self.start_tokens or ([] if self.empty_prompt_token_id is None else [self.empty_prompt_token_id])

    @property
    def context_length(self) -> int | None:
        """The number of positions that the base model has, the prefix's included, or None if it has no limit."""
        config = self.text_config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return limit if limit and limit > 0 else None
