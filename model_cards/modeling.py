"""An LHTS model: its configuration, its samplers, and how it is loaded and saved.

This file is generated from the modules of lhts_hf, which are named below. Change those, and not this.
"""


# ---- lhts_hf.files ----

"""Stored files: their format versions, and writing them so that a failure leaves what was there before.

`hub/guard.py` decides what may be replaced.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

Json = dict[str, Any]  # a stored document, or a part of one

SCRATCH_PREFIX = ".lhts-saving-"
FOLDER_LOCK = ".lhts-lock"  # held by the run that is saving a model in the folder
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EIO, errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG)
_ERRNO_IN_TEXT = re.compile(r"\(os error (\d+)\)")  # from the Rust code of safetensors and tokenizers
_SHORT_WRITE = re.compile(r"inline_container|iostream error|\d+ requested and \d+ written")  # from torch and numpy


def check_version(found: object, newest: int, source: object) -> None:
    """Refuse `source`, a file or a description of one, unless this release can read its format version."""
    if not isinstance(found, int) or found > newest:
        raise ValueError(
            f"{source} has format version {found!r}, and this lhts_hf reads up to {newest}. Upgrade lhts_hf."
        )


def digest(contents: object) -> str:
    """Return a hash of JSON-like contents, by which a run recognises its inputs."""
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


class SaveError(OSError):
    """A file could not be written. The message has the cause and the remedy."""


def _error_number(error: BaseException) -> int | None:
    """Return the system's code for a failure, also where a library gives it only as text."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    if match := _ERRNO_IN_TEXT.search(str(error)):
        return int(match[1])
    return errno.ENOSPC if _SHORT_WRITE.search(str(error)) else None


def is_disk_full(error: BaseException) -> bool:
    return not isinstance(error, SaveError) and _error_number(error) in _DISK_IS_FULL


@contextmanager
def explaining_write_errors(target: Path) -> Iterator[None]:
    """Turn a failure to write `target` into one `SaveError`. Other errors, such as a lack of memory, pass through."""
    try:
        yield
    except SaveError as error:
        if error.__cause__ is None or SCRATCH_PREFIX not in str(error):
            raise
        raise _save_error(target, error.__cause__) from error.__cause__  # it named a scratch folder
    except Exception as error:
        if _error_number(error) not in (*_DISK_IS_FULL, *_CANNOT_WRITE):
            raise
        raise _save_error(target, error) from error


def _save_error(target: Path, cause: BaseException) -> SaveError:
    remedy = "Free some space on that disk" if is_disk_full(cause) else "Check that this is a folder you may write in"
    reason = os.strerror(_error_number(cause) or errno.EIO)
    return SaveError(f"Could not save to {target}: {reason}. {remedy}, and try again. Earlier files are unchanged.")


def files_in(folder: Path) -> list[str]:
    """Return the path of every file under `folder`, relative to it and with forward slashes."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def obstacle(folder: Path, name: str) -> Path | None:
    """Return what writing `folder / name` would replace: that entry, or a file or link in place of a parent."""
    for parent in reversed(Path(name).parents[:-1]):
        if (path := folder / parent).is_symlink() or path.is_file():
            return path
    return folder / name if os.path.lexists(folder / name) else None


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary folder inside `folder`. If `folder` is new and nothing is moved there, it goes too."""
    is_new = not folder.exists()
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
                yield Path(scratch)
        except BaseException:
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
            raise


def remove_scratch(folder: Path) -> None:
    """Delete what a killed process was writing in `folder`. Call this only with the folder's lock."""
    for path in folder.glob(f"{SCRATCH_PREFIX}*"):
        shutil.rmtree(path)


def move_into(scratch: Path, folder: Path, last: Collection[str] = ()) -> None:
    """Move each file of `scratch` to the same place in `folder`, those named in `last` last.

    A file that is replaced keeps its mode. A symbolic link is replaced too, and is never written through.
    """
    names = sorted(files_in(scratch), key=lambda name: name in last)
    usual = scratch / f"{SCRATCH_PREFIX}mode"  # safetensors writes private files, so new ones get this file's mode
    usual.touch()
    for name in names:
        is_replacing = (folder / name).is_file()
        if is_replacing:
            flush(scratch / name)
        with suppress(PermissionError):  # some file systems have no modes
            shutil.copymode(folder / name if is_replacing else usual, scratch / name)
    for name in names:
        if (found := obstacle(folder, name)) and found != folder / name:
            found.unlink()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(scratch / name, folder / name)
    usual.unlink()


def flush(path: Path) -> None:
    """Wait until a file is on the disk. Some file systems report that they are full only then."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Delete these files in order, and the subfolders that this empties. Nothing is deleted through a link."""
    for name in names:
        if found := obstacle(folder, name):
            found.unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it holds other files
                (folder / parent).rmdir()


@contextmanager
def writing_into(folder: Path, last: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, and move its files into `folder` once all are written, those named in `last` last."""
    with scratch_in(folder) as scratch:
        yield scratch
        move_into(scratch, folder, last)


def write_text(path: Path, text: str) -> None:
    """Replace `path` only once all of `text` is written."""
    with writing_into(path.parent) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")


@contextmanager
def locked(target: Path, lock_file: Path) -> Iterator[None]:
    """Be the only run that writes `target`. The system frees the lock of a process that is killed."""
    lock = FileLock(lock_file, blocking=False, thread_local=False)
    with explaining_write_errors(target), suppress(Timeout):
        lock.acquire()
    if not lock.is_locked:
        raise FileExistsError(f"{target} is in use by another run. Wait for that to end, or choose another output.")
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file
            lock_file.unlink()
        lock.release()


# ---- lhts_hf.model.configuration ----

"""The settings saved with a checkpoint."""

from typing import Any, ClassVar, Literal

import transformers
from transformers.utils.versions import require_version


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


# ---- lhts_hf.model.frozen_linear ----

"""Speed up linear layers whose weights do not change, in passes that need no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary
from torch.utils.weak import WeakIdKeyDictionary

_SMALL = 1 << 16  # Weights with fewer entries gain nothing.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_PROCESSOR: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
# On Intel processors, the default kernel is the faster one for up to this many rows times a transposed weight.
_FEW_ROWS = 32 if "Intel" in str(_PROCESSOR.get("cpu_name")) else 0


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)  # an offloaded weight is on "meta"
    return torch.get_autocast_dtype(device.type) if is_on else None


def has_large_weights(network: torch.nn.Module) -> bool:
    """Return whether any weight is large enough for `FrozenLinear` to act on it."""
    return any(weight.numel() >= _SMALL for weight in network.parameters())


def linear_plus(x: Tensor, weight: Tensor, change: Tensor) -> Tensor:
    """Return `linear(x, weight) + change`. The sum is rounded once, so half precision keeps a small change."""
    if has_torch_function_unary(x):
        return handle_torch_function(linear_plus, (x,), x, weight, change)
    return torch.addmm(change.flatten(0, -2), x.flatten(0, -2), weight.T).view_as(change)


class FrozenLinear(TorchFunctionMode):
    """Inside this context, in this thread, linear layers run in two faster ways. The model is not touched.

    - Under autocast each weight is cast once and kept here. Autocast alone recasts frozen weights at every token.
    - On a CPU the product goes to oneDNN. For a few rows, torch's default float32 kernel costs about three times as
      much as for one row, while oneDNN costs little more.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cast = WeakIdKeyDictionary()  # Each cast is freed with its weight, which may be a temporary.

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func in (linear, linear_plus, torch.addmm) and not kwargs and len(args) == 3 and not torch.is_grad_enabled():
            transposed = func is torch.addmm  # GPT-2's Conv1D calls this.
            x, weight, added = (args[1], args[2], args[0]) if transposed else args
            bias, change = (None, added) if func is linear_plus else (added, None)
            is_plain = type(weight) in (Tensor, torch.nn.Parameter) and (bias is None or bias.ndim == 1)
            is_fast = transposed and len(x) <= _FEW_ROWS and not autocast_dtype(x.device)
            if (
                is_plain
                and not is_fast
                and weight.numel() >= _SMALL
                and x.numel()
                and not torch.compiler.is_compiling()
            ):
                return self._linear(x, weight, bias, change, transposed)
        return func(*args, **(kwargs or {}))

    def _linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, change: Tensor | None, transposed: bool
    ) -> Tensor:
        lowered = autocast_dtype(x.device)
        dtype = lowered or weight.dtype
        matrix = weight.T if transposed else weight
        onednn = x.is_cpu and _HAS_ONEDNN and torch.backends.mkldnn.enabled and _onednn_takes(dtype)
        if lowered:
            if weight not in self._cast:
                matrix = matrix.to(dtype).contiguous().detach()  # the entry must not keep its own key alive
                packed = torch.ops.mkldnn._reorder_linear_weight(matrix) if onednn else matrix
                self._cast[weight] = packed, None if bias is None else bias.to(dtype)
            x = x.to(dtype)
            matrix, bias = self._cast[weight]
        if not onednn:
            return linear(x, matrix, bias) if change is None else linear_plus(x, matrix, change)
        if change is None:
            return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(x, change, matrix, None, "add")


def _onednn_takes(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


# ---- lhts_hf.model.placement ----

"""Reading the weights of a model that accelerate has spread or offloaded, and moving tensors to its devices."""

from collections.abc import Iterator

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn

DeviceMap = dict[str, int | str | torch.device]


def execution_device(layer: nn.Module) -> torch.device:
    """Return the device on which a layer runs. If the layer is offloaded, its weights are on no device until then."""
    if has_offloaded_params(layer):
        return torch.device(vars(layer)["_hf_hook"].execution_device)
    return next(layer.parameters()).device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`, without waiting for the device where that is safe.

    CUDA has read ordinary host memory by the time the call returns. MPS may read it after it has been freed.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def is_offloaded(model: nn.Module) -> bool:
    return any(map(has_offloaded_params, model.modules()))


def weight_and_bias(layer: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """Return a layer's weight and bias. If the layer is offloaded, they are copies on the device where it runs."""
    with align_module_device(layer):
        return layer.weight, layer.bias


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's parameters, with tied ones once. Each offloaded one is read from where it is kept."""
    tied = getattr(model, "all_tied_weights_keys", {}) if is_offloaded(model) else {}
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        if tied.get(name) in weights:  # offloading makes two parameters of one
            continue
        owner, _, own = name.rpartition(".")
        if weight.is_meta:
            with align_module_device(layer := model.get_submodule(owner), "cpu"):
                loaded = layer.get_parameter(own).detach()
        yield name, loaded if weight.is_meta else weight.detach()


def inner_device_map(device_map: DeviceMap, name: str) -> DeviceMap:
    """Return the part of a model's device map that places its submodule `name`."""
    inside = {key: device for key, device in device_map.items() if key in ("", name) or key.startswith(f"{name}.")}
    return {key.removeprefix(name).removeprefix("."): device for key, device in inside.items()}


# ---- lhts_hf.model.network ----

"""Take a stock causal LM apart into its body and its output layer, so that logits can be made a few at a time."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel


if TYPE_CHECKING:

    class Network(PreTrainedModel, GenerationMixin):
        """A stock causal LM. transformers has no one class for these."""

        generation_config: GenerationConfig

        def get_input_embeddings(self) -> nn.Embedding: ...
        def get_output_embeddings(self) -> nn.Linear: ...
else:
    Network = PreTrainedModel


class Traits(NamedTuple):
    """Says which ways of running a network give the same predictions as running each sequence by itself."""

    pads: bool = True  # with left padding
    caches: bool = True  # with a cache whose rows branch
    trees: bool = False  # as a tree of tokens: see attention.py


def traits_of(network: nn.Module) -> Traits:
    return Traits(*vars(network).get("lhts_traits", ()))


def set_traits(network: nn.Module, traits: Traits) -> None:
    vars(network)["lhts_traits"] = tuple(traits)  # on the network, so that its copies have them too


def body_of(network: Network) -> nn.Module:
    """Return everything before the output layer. A few families, such as Llama 4, misname their `base_model`."""
    return getattr(network, "model", network) if network.base_model is network else network.base_model


@cache
def _takes_positions(forward: Callable[..., object]) -> bool:
    return "position_ids" in inspect.signature(forward).parameters


def call_with_positions(module: nn.Module, position_ids: Tensor, **inputs: Any) -> Any:
    """Call a model, with `position_ids` if it takes them. Those that do not, such as BLOOM, read the mask."""
    if _takes_positions(module.__class__.forward):
        inputs["position_ids"] = position_ids
    return module(**inputs, return_dict=True)


def mask_if_padded(attention_mask: Tensor) -> Tensor | None:
    """Return None for a mask of ones, which lets attention take its faster causal path."""
    return None if attention_mask.all() else attention_mask


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch gradients and dropout off. Afterwards each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def logit_cap(config: PreTrainedConfig) -> float | None:
    names = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


class LogitFinish(NamedTuple):
    """What follows the output layer: Cohere, Granite and Falcon-H1 scale the logits, and Gemma 2 caps them."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        scaling = getattr(config, "logits_scaling", None) or 1
        return cls(scale * (scaling if config.model_type == "hyperclovax" else 1 / scaling), logit_cap(config))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


@dataclass
class OutputHead:
    """Turns hidden states into float32 logits. They may differ from the model's own by a constant at each position."""

    weight: Tensor
    bias: Tensor | None
    finish: LogitFinish

    @classmethod
    def of(cls, network: Network) -> Self:
        config = network.config.get_text_config()
        weight, bias = weight_and_bias(network.get_output_embeddings())
        if dtype := autocast_dtype(weight.device):
            # GPT-2's logits lie near -100, where bf16 steps by 0.5. Centring the rows moves them to near 0.
            if not logit_cap(config):
                weight = weight - weight.detach().mean(0)
            weight = weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return cls(weight, bias, LogitFinish.of(config))

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = nn.functional.linear(hidden.to(self.weight), self.weight, self.bias)
        return self.finish(logits.float())


# ---- lhts_hf.model.attention ----

"""Split attention over a tree of tokens into a few calls of `scaled_dot_product_attention`.

Each token must see exactly its ancestors and itself. The tokens to run come as stretches, which have no fork inside.

- A stretch that is at least half of its sequence, such as a prompt, runs as causal attention with no mask.
- A long stretch after a longer prefix runs as causal attention with an offset.
- Other stretches, such as the single tokens of a decoding step, attend under a mask. Those with much in common, such
  as the particles of one prompt, form a group that reads their shared keys once. No group reads another's keys.

Sequences or groups of similar size are padded into one batch. Costs are counted in units of one query attending to
one key.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


_Batched = TypeVar("_Batched")
_Index = slice | Tensor

_COPY_COST = 12  # This is the cost of copying one key and its value,
_READ_COST = 6  # and this is the least that reading them in place costs.
_CPU_CALL_COST = 1000
_GPU_CALL_COST = 200_000
_CPU_BATCH_SLOTS = 1 << 13  # A batch copies at most this many keys, unless one of its members needs more.
_GPU_BATCH_SLOTS = 1 << 18
_PADDING_SHARE = 1 / 8  # Padding may add this share to the cost of a batch.
_LONG_STRETCH = 64
_SHORT_SEQUENCE = 256
_OFFSET_QUERIES = 1024  # A long stretch attends in pieces of this size, so that each skips the keys after it.


def has_plain_attention(network: Network) -> bool:
    """Return whether the config rules out what a short trial misses: windows, and RoPE that depends on length."""
    config = network.config.get_text_config()
    has_window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    is_full = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "attention"}
    rope = str(getattr(config, "rope_parameters", ""))
    has_fixed_rope = "dynamic" not in rope and "longrope" not in rope
    return config._attn_implementation == "sdpa" and is_full and has_fixed_rope and not has_window


def takes_trees(network: Network) -> bool:
    """Return whether this network gives its own results when it is run on a tree of tokens."""
    return traits_of(network).trees and has_plain_attention(network)


class Stretch(NamedTuple):
    """Consecutive tokens of one sequence that are to be run. A slot is the place of a token's keys and values."""

    tokens: Sequence[int]
    slots: np.ndarray  # of the whole sequence, from its first token to the last of `tokens`
    temperature: float


def padded_width(width: int) -> int:
    """Round a number of slots up, by at most 31 or an eighth, so that many decoding steps have the same shapes."""
    step = max(32, 1 << max(0, width.bit_length() - 4))
    return -(-width // step) * step


def _as_index(places: np.ndarray, device: torch.device) -> _Index:
    """Return a slice, which needs no copy, if the places are consecutive."""
    places = places.ravel()
    first = int(places[0])
    if places[-1] - first == len(places) - 1 and (np.diff(places) == 1).all():
        return slice(first, first + len(places))
    return to_device(torch.from_numpy(places), device)


def _take(table: Tensor, index: _Index) -> Tensor:
    return table[index] if isinstance(index, slice) else table.index_select(0, index.to(table.device))


def _additive(visible: Tensor, query: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(query.device, autocast_dtype(query.device) or query.dtype)


def _attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attend under an additive mask, or with none causally.

    On a CPU, the fused kernel's gradient for a short sequence in bf16 takes several times that of the plain formula.
    """
    count, length = query.shape[2], keys.shape[2]
    if not (query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16 and length <= _SHORT_SEQUENCE):
        return scaled_dot_product_attention(query, keys, values, mask, is_causal=mask is None, scale=scale)
    mask = torch.full((count, length), -torch.inf).triu(1) if mask is None else mask
    scores = torch.add(mask, (query @ keys.mT).float(), alpha=scale or query.shape[-1] ** -0.5)
    return scores.softmax(-1).to(values.dtype) @ values


@dataclass
class _AttentionCall:
    """A batch of queries and the slots that they read. Both indices list the batch's rows one after another."""

    rows: int
    queries: _Index
    slots: _Index

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        query = _take(query, self.queries).unflatten(0, (self.rows, -1))
        keys, values = (
            _take(part, self.slots).unflatten(0, (self.rows, -1)).transpose(1, 2) for part in (keys, values)
        )
        return self._attend(query, keys, values, scale).flatten(0, 1)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are (rows, queries, key heads, group, width). Keys are (rows, heads, slots, -1)."""
        raise NotImplementedError


@dataclass
class _CausalCall(_AttentionCall):
    """Plain causal attention, or with `is_offset` the last tokens of one sequence, in reverse order."""

    is_offset: bool = False

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        _, count, _, group, _ = query.shape
        mask = None
        if self.is_offset:
            # Query i sees key j if i + j < length. So the mask is a view of one vector, and takes no memory on a CPU.
            length = keys.shape[2]
            mask = _additive(torch.arange(length + count - 1, device=query.device) < length, query).unfold(0, length, 1)
            mask = mask if query.is_cpu else mask.contiguous()
        # Key heads join the batch, so that a group of query heads shares its keys with no copy, in every kernel.
        keys, values = (part.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for part in (keys, values))
        query = query.permute(0, 2, 3, 1, 4).flatten(0, 1)
        result = _attention(query, keys, values, mask, scale)
        return result.unflatten(0, (self.rows, -1)).permute(0, 3, 1, 2, 4)


@dataclass
class _MaskedCall(_AttentionCall):
    visible: Tensor  # (rows, queries, slots)
    _masks: dict[tuple[object, ...], Tensor] = field(default_factory=dict)  # The layers share these.

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        _, count, _, group, _ = query.shape
        kind = (group, query.dtype, query.device)
        if kind not in self._masks:
            mask = _additive(self.visible, query)[:, None]
            self._masks[kind] = mask if count == 1 else mask.repeat_interleave(group, 2)
        # A group of query heads counts as more queries of one head, so that its keys are read once.
        query = query.transpose(1, 2).flatten(2, 3)
        result = _attention(query, keys, values, self._masks[kind], scale)
        return result.unflatten(2, (count, group)).transpose(1, 2)


class _Queries(NamedTuple):
    """A stretch, as `length` queries from the index `first` among all the tokens of a pass."""

    first: int
    length: int
    slots: np.ndarray


@dataclass
class _MaskGroup:
    """Stretches that attend to one list of slots. They are added in sorted order."""

    members: list[_Queries] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)  # how many slots each member shares with the one before it
    queries: int = 0
    width: int = 0  # the number of distinct slots

    def add(self, member: _Queries, shared: int) -> None:
        self.members.append(member)
        self.shared.append(shared)
        self.queries += member.length
        self.width += len(member.slots) - shared

    @property
    def cost(self) -> int:
        return _masked_cost(self.queries, self.width)

    def query_places(self) -> list[int]:
        return [place for first, length, _ in self.members for place in range(first, first + length)]

    def slots(self) -> np.ndarray:
        return np.concatenate([member.slots[known:] for member, known in zip(self.members, self.shared, strict=True)])

    def columns(self) -> Iterator[np.ndarray]:
        """Yield for each member the places of its slots in `slots()`."""
        columns = np.zeros(0, dtype=np.int64)
        end = 0
        for member, shared in zip(self.members, self.shared, strict=True):
            begin, end = end, end + len(member.slots) - shared
            columns = np.concatenate([columns[:shared], np.arange(begin, end)])
            yield columns

    def reveal(self, visible: np.ndarray, first_slot: int | None = None) -> None:
        """Fill in a mask, (queries, slots), whose columns are `slots()`, or else all slots from `first_slot` on."""
        if first_slot is None and self.queries == 1:
            visible[0, : self.width] = True
            return
        each = self.columns() if first_slot is None else (member.slots - first_slot for member in self.members)
        row = 0
        for (_, length, _), columns in zip(self.members, each, strict=True):
            visible[row][columns] = True
            if length > 1:
                visible[row + 1 : row + length] = visible[row]
                visible[row : row + length, columns[-length:]] = np.tri(length, dtype=bool)
            row += length


def _masked_cost(queries: int, width: int) -> int:
    return width * (queries + _COPY_COST)


def _causal_cost(queries: int, width: int) -> int:
    return width * (queries // 2 + _COPY_COST)


def _mask_groups(stretches: list[_Queries]) -> list[_MaskGroup]:
    """Group the stretches that cost less together than apart. Those that share no token are never grouped."""
    groups: list[_MaskGroup] = []
    last = np.zeros(0, dtype=np.int64)
    for member in sorted(stretches, key=lambda member: member.slots.tobytes()):
        length = len(member.slots)
        shared = int(np.count_nonzero(last[:length] == member.slots[: len(last)]))
        last = member.slots
        if shared:
            group = groups[-1]
            together = _masked_cost(group.queries + member.length, group.width + length - shared)
            if together < group.cost + _masked_cost(member.length, length):
                group.add(member, shared)
                continue
        groups.append(_MaskGroup())
        groups[-1].add(member, 0)
    return groups


class AttentionPlan:
    """The attention of one pass of a network, which every layer calls with its own queries, keys and values.

    Args:
        stretches: The tokens of the pass, in the order in which the network has them.
        device: Where the indices and masks go. It also decides what one more call costs.
        capacity: The number of slots in a KV cache, which is a `padded_width`. Masks are then padded to such widths.
            None means that the only keys are those of this pass.
    """

    def __init__(self, stretches: Sequence[Stretch], device: torch.device, capacity: int | None = None) -> None:
        self._device = device
        self._capacity = capacity
        self._calls: list[_AttentionCall] = []
        count = sum(len(stretch.tokens) for stretch in stretches)
        self._results = 0  # the number of rows that the calls return, padding included
        self._places = np.empty(count, dtype=np.int64)  # each token's row among those
        self._call_cost = _CPU_CALL_COST if device.type == "cpu" else _GPU_CALL_COST
        if torch.is_grad_enabled():  # Each call's gradient is as large as all the keys.
            self._call_cost += count * _COPY_COST

        causal = []
        masked = []
        first = 0
        for tokens, slots, _ in stretches:
            own = _Queries(first, len(tokens), slots)
            first += own.length
            if own.length > 1 and 2 * own.length >= len(slots):
                causal.append(own)
            elif own.length >= _LONG_STRETCH and own.length * len(slots) >= 4 * self._call_cost:
                self._add_offset(own)
            else:
                masked.append(own)
        for batch in self._batches(causal, lambda own: (len(own.slots), len(own.slots)), _causal_cost):
            self._add_causal(batch)
        groups = _mask_groups(masked)
        copied = [group for group in groups if not self._add_in_place(group, is_alone=len(groups) == 1)]
        for part in self._batches(copied, lambda group: (group.queries, self._padded(group.width)), _masked_cost):
            self._add_masked(part)
        self._order = _as_index(self._places, device)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are (tokens, heads, width). `keys` and `values` are (slots, key heads, width)."""
        grouped = query.unflatten(1, (keys.shape[1], -1))
        parts = [call(grouped, keys, values, scale) for call in self._calls]
        return _take(parts[0] if len(parts) == 1 else torch.cat(parts), self._order).flatten(1, 2)

    def _padded(self, width: int) -> int:
        return width if self._capacity is None else padded_width(width)

    def _batches(
        self, items: list[_Batched], shape_of: Callable[[_Batched], tuple[int, int]], cost: Callable[[int, int], int]
    ) -> list[list[_Batched]]:
        """Batch items of similar shape, (queries, slots), so that padding costs little more than a call would."""
        most_slots = _CPU_BATCH_SLOTS if self._device.type == "cpu" else _GPU_BATCH_SLOTS
        batches: list[list[_Batched]] = []
        most_queries = widest = needed = 0
        for item in sorted(items, key=shape_of, reverse=True):
            queries, width = shape_of(item)
            widest = max(widest, width)
            needed += cost(queries, width)
            rows = len(batches[-1]) + 1 if batches else 0
            is_cheap = rows * cost(most_queries, widest) <= needed * (1 + _PADDING_SHARE) + self._call_cost
            if not (batches and is_cheap and rows * widest <= most_slots):
                batches.append([])
                most_queries, widest, needed = queries, width, cost(queries, width)
            batches[-1].append(item)
        return batches

    def _add_causal(self, batch: list[_Queries]) -> None:
        """Run whole sequences, padded on the right. Cached tokens and padding get queries that are then dropped."""
        width = len(batch[0].slots)
        queries, slots = np.empty((2, len(batch), width), dtype=np.int64)
        for row, (first, length, own) in enumerate(batch):
            known = len(own) - length
            queries[row] = first + np.arange(-known, width - known).clip(0, length - 1)
            slots[row] = own[-1]
            slots[row, : len(own)] = own
            self._places[first : first + length] = self._results + np.arange(known, len(own))
            self._results += width
        self._calls.append(_CausalCall(len(batch), _as_index(queries, self._device), _as_index(slots, self._device)))

    def _add_offset(self, own: _Queries) -> None:
        for begin in range(0, own.length, _OFFSET_QUERIES):
            end = min(own.length, begin + _OFFSET_QUERIES)
            queries = own.first + np.arange(end - 1, begin - 1, -1)
            slots = _as_index(own.slots[: len(own.slots) - own.length + end], self._device)
            self._calls.append(_CausalCall(1, _as_index(queries, self._device), slots, is_offset=True))
            self._places[queries] = self._results + np.arange(len(queries))
            self._results += len(queries)

    def _add_in_place(self, group: _MaskGroup, is_alone: bool) -> bool:
        """Let a group read the range that its slots lie in, if that is cheaper than a copy. Return whether it does."""
        budget = _masked_cost(group.queries, self._padded(group.width)) - (0 if is_alone else self._call_cost)
        slot_cost = max(group.queries, _READ_COST)
        if self._padded(group.width) * slot_cost >= budget:
            return False
        slots = group.slots()
        first = int(slots.min())
        width = self._padded(int(slots.max()) + 1 - first)
        if width * slot_cost >= budget:
            return False
        first = first if self._capacity is None else min(first, self._capacity - width)
        visible = np.zeros((1, group.queries, width), dtype=bool)
        group.reveal(visible[0], first)
        self._add_groups([group], slice(first, first + width), visible)
        return True

    def _add_masked(self, groups: list[_MaskGroup]) -> None:
        width = self._padded(max(group.width for group in groups))
        slots = np.empty((len(groups), width), dtype=np.int64)
        visible = np.zeros((len(groups), groups[0].queries, width), dtype=bool)
        for row, group in enumerate(groups):
            slots[row] = group.members[0].slots[0]
            slots[row, : group.width] = group.slots()
            group.reveal(visible[row])
        visible[:, :, 0] = True  # All of a group have one first token. Padding must see something, or it gives NaN.
        self._add_groups(groups, _as_index(slots, self._device), visible)

    def _add_groups(self, groups: list[_MaskGroup], slots: _Index, visible: np.ndarray) -> None:
        count = visible.shape[1]
        queries = []
        for group in groups:
            own = group.query_places()
            queries += own + own[:1] * (count - len(own))
            self._places[own] = range(self._results, self._results + len(own))
            self._results += count
        mask = to_device(torch.from_numpy(visible), self._device)
        self._calls.append(_MaskedCall(len(groups), _as_index(np.array(queries), self._device), slots, mask))


# ---- lhts_hf.model.conditioning ----

"""The small learned parts through which T enters. Each is scaled by 1 - T, so that it does nothing at T = 1."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # Rounding from float32 drops this many bits.
_STRIDE = 40503  # 2^16 over the golden ratio, so that its multiples spread evenly
_QUIET_NAN = 0x7FC00000


def add_change(values: Tensor, change: Tensor) -> Tensor:
    """Return `values + change` in the precision of `values`, rounded so that a small change is kept on average.

    In half precision the nearest number to the sum is often the old value, which would lose much of a trained effect
    near T = 1. So each column rounds up from its own threshold (dithering). A change of 0 gives `values` exactly.
    """
    if values.dtype not in _DROPPED_BITS:
        return values + change.to(values.dtype)
    total = values + change.float()
    step = 1 << _DROPPED_BITS[values.dtype]
    thresholds = torch.arange(0, total.shape[-1] * _STRIDE, _STRIDE, device=total.device).int() & (step - 1)
    # Gradients pass as they do through a cast. The clamp keeps a NaN from overflowing into a number.
    total.detach().view(torch.int32).clamp_(max=_QUIET_NAN).add_(thresholds).bitwise_and_(-step)
    return total.to(values.dtype)


class TemperaturePrefix(nn.Module):
    """Adds (1 - T) * v to the first token's embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(width, dtype=torch.float32))

    def reset_parameters(self) -> None:
        init.zeros_(self.vector)

    def forward(self, embeddings: Tensor, is_prefix: Tensor, strength: Tensor) -> Tensor:
        """Add the prefix to `embeddings`, (rows, length, width), where `is_prefix`. `strength` is each row's 1 - T."""
        offset = strength.to(embeddings.device)[:, None, None] * self.vector.to(embeddings.device, torch.float32)
        return torch.where(is_prefix.to(embeddings.device)[..., None], add_change(embeddings, offset), embeddings)


class Lookahead(nn.Module):
    """Adds (1 - T) * g(hidden state) before the output layer.

    g is affine: a low-rank map of the standardised state, a constant, and a multiple of the state itself. It starts
    at zero. `calibrate` sets its units so that one learning rate suits it and the adapter, on any model.

    With `linear`, a projection of the state that is 1 on average stands in for the number 1. g then has no constant,
    and can be folded into an output layer that has no room for one.
    """

    mean: Tensor
    inverse_std: Tensor
    gain: Tensor

    def __init__(self, width: int, rank: int, linear: bool) -> None:
        super().__init__()
        self.linear = linear
        self.down = nn.Parameter(torch.empty(rank, width, dtype=torch.float32))
        self.up = nn.Parameter(torch.empty(width, rank, dtype=torch.float32))
        self.constant = nn.Parameter(torch.empty(width, dtype=torch.float32))
        self.sharpening = nn.Parameter(torch.empty(1, dtype=torch.float32))
        for name, size in (("mean", width), ("inverse_std", width), ("gain", 1)):
            self.register_buffer(name, torch.empty(size, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for tensor in (self.down, self.constant, self.sharpening, self.mean):
            init.zeros_(tensor)
        for tensor in (self.inverse_std, self.gain):
            init.ones_(tensor)
        bound = len(self.up) ** -0.5
        init.uniform_(self.up, -bound, bound)

    @torch.no_grad()
    def calibrate(self, mean: Tensor, std: Tensor, output_weight: Tensor) -> None:
        self.mean.copy_(mean)
        # A batch of nearly equal states says nothing of their spread, so their typical size stands in for it.
        shortfall = (mean.abs().median() - 4 * std.mean()).clamp(min=0)
        self.inverse_std.copy_(1 / (std + 0.05 * std.mean() + shortfall).clamp(min=1e-6))
        self.gain.fill_(0.2 / output_weight.float().var(0).mean().sqrt())

    def forward(self, hidden: Tensor, strength: Tensor) -> Tensor:
        with torch.autocast(self.down.device.type, enabled=False):
            state = hidden.to(self.down.device, torch.float32)
            unit: Tensor | int = 1
            if self.linear:
                direction = self.mean * self.inverse_std.float() ** 2
                unit = (state @ direction / (self.mean.float() @ direction).clamp(min=1e-6))[..., None]
            standardised = (state - unit * self.mean) * self.inverse_std
            low_rank = standardised @ self.down.float().T @ self.up.float().T
            change = self.gain * (low_rank + unit * self.constant) + 4 * self.sharpening * state
            return add_change(hidden.to(state.device), strength.to(state.device)[:, None, None] * change)


class MergedLayer(NamedTuple):
    """A linear layer's weight with its adapter, at one temperature.

    In float32 the two are added. In half precision the sum would round much of the adapter away. There the adapter's
    second matrix stands beside the weight, as more columns, so that one product sums both before it rounds.
    """

    weight: Tensor  # (outputs, inputs), or with `down` (outputs, inputs + rank)
    down: Tensor | None = None  # (rank, inputs): the adapter's first matrix, if it has not been added

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.down is not None:
            x = torch.cat([x, nn.functional.linear(x, self.down)], -1)
        return nn.functional.linear(x, self.weight, bias)


Merged = dict[nn.Module, MergedLayer]


class Conditioning(NamedTuple):
    """Holds what the layers inside a stock network need to know during one call of q_T."""

    strength: Tensor  # 1 - T, (rows,)
    prefix: TemperaturePrefix
    is_prefix: Tensor  # (rows, length)
    merged: Merged | None


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: Conditioning | None = None  # torch.compile cannot guard a class attribute that a thread shadows


current = _Current()


@contextmanager
def conditioned(call: Conditioning | None) -> Iterator[None]:
    """Switch the prefix and the adapter on, in this thread only. Outside this context the network is p."""
    previous = current.call
    current.call = call
    try:
        yield
    finally:
        current.call = previous


def add_prefix(layer: nn.Module, inputs: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
    """Add the prefix, as a hook on the embedding layer. `inputs_embeds` would skip what some models do with ids."""
    if (call := current.call) is None:
        return embeddings
    by_row = embeddings.view(len(call.strength), -1, embeddings.shape[-1])
    return call.prefix(by_row, call.is_prefix, call.strength).view_as(embeddings)


# ---- lhts_hf.model.adapter ----

"""LoRA from peft, with each row's update scaled by 1 - T.

The scale is set for the length of one call (see `conditioned`). Outside such a call the adapter is off, so the wrapped
network, called directly, is the reference p. An unscaled adapter is the same at every T, and stands in for the paper's
full finetune.
"""

import copy
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate.utils import has_offloaded_params
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as _DEFAULT_TARGETS
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


Settings = dict[str, Any]  # `config.adapter`
SKIPPED = "skipped_layers"  # This key lists the targeted layers that cannot take a scale for each row.
SCALED = "scaled"  # This key is False for an adapter that does not depend on T, and is otherwise absent.

_Strength = TypeVar("_Strength", float, Tensor)
_SELECTING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_BITSANDBYTES_LAYERS = ("Linear4bit", "Linear8bitLt")
# The options that leave the base weights alone and keep the update a plain product of two matrices.
_SUPPORTED = (
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    *_SELECTING,
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
)
_WITHOUT_EFFECT = (
    "task_type",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "fan_in_fan_out",
)


def _is_bare_product(layer: nn.Module) -> bool:
    """Return whether calling the layer only multiplies by its weight. accelerate's hooks replace `forward`."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) is nn.Linear and layer.bias is None and type(layer.weight) is nn.Parameter and not has_hooks


class ScaledLoraLinear(lora.Linear):
    is_scaled = True

    def factor(self, strength: _Strength) -> _Strength:
        """Return what the product of the two matrices is multiplied by, where 1 - T is `strength`."""
        return (strength if self.is_scaled else 0 * strength + 1) * self.scaling["default"]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        call = current.call
        if call is None or self.disable_adapters:
            return self.base_layer(x, *args, **kwargs)
        if call.merged is not None and type(self.base_layer) in (nn.Linear, Conv1D):
            return call.merged[self](x, self.bias)
        down = self.lora_A["default"].get_parameter("weight")
        up = self.lora_B["default"].get_parameter("weight")
        lowered = autocast_dtype(x.device) if _is_bare_product(self.base_layer) else None
        x = x.to(lowered or x.dtype)  # Autocast would cast it once for each product.
        dropped = self.lora_dropout["default"](x) if self.training else x
        low = nn.functional.linear(self._cast_for(dropped.to(down.device), down), down)
        scale = self.factor(call.strength.to(low.device)).to(low.dtype)
        low = (low.reshape(len(scale), -1) * scale[:, None]).view_as(low)  # some models flatten rows and columns
        change = nn.functional.linear(low, up)
        if lowered:
            return linear_plus(x, self.base_layer.get_parameter("weight"), change)
        return add_change(self.base_layer(x, *args, **kwargs), change)

    @staticmethod
    def _cast_for(x: Tensor, weight: Tensor) -> Tensor:
        return x if torch.is_autocast_enabled(x.device.type) else x.to(weight.dtype)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("An LHTS adapter is scaled by 1 - T on every call, so peft cannot merge it. Keep it unmerged.")


def adapter_settings(peft_config: object) -> Settings:
    """Return the settings that a checkpoint stores. Options that would change the base model are refused."""
    if type(peft_config) is not LoraConfig:
        raise ValueError(f"`peft_config` must be a peft LoraConfig, not {type(peft_config).__name__}.")
    given = peft_config.to_dict()
    defaults = LoraConfig().to_dict()
    refused = [k for k, v in given.items() if k not in _SUPPORTED + _WITHOUT_EFFECT and v != defaults.get(k)]
    if given["init_lora_weights"] not in (True, False, "gaussian", "orthogonal"):
        refused.append("init_lora_weights")
    if refused:
        options = ", ".join(f"`{name}={given[name]!r}`" for name in refused)
        raise ValueError(
            f"LoraConfig with {options} is not supported: the adapter must be plain LoRA that leaves the base model, "
            "which is the reference, unchanged. Remove that option, or train all weights with no `peft_config`."
        )
    return json.loads(json.dumps({name: given[name] for name in _SUPPORTED}, default=sorted))


def targeted_layers(network: Network, settings: Settings) -> list[str]:
    """Return the names of the linear layers that `settings` ask for.

    peft would read the same settings as covering fused experts and routers too, which are not layers.
    """
    targets = settings["target_modules"] or _DEFAULT_TARGETS.get(network.config.model_type, "all-linear")
    takes_all = isinstance(targets, str) and targets.lower() == "all-linear"
    options = {name: settings[name] for name in _SELECTING if name in settings}
    config = LoraConfig(**{**options, "target_modules": ".*" if takes_all else targets})
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    names = []
    for name, module in network.named_modules():
        if not check_target_module_exists(config, name):
            continue
        if isinstance(module, nn.Linear | Conv1D) and module not in ends:
            names.append(name)
        elif not takes_all:
            raise ValueError(
                f"LoRA on `{name}` is not supported. Give `target_modules` only linear layers inside the blocks, "
                'or "all-linear".'
            )
    return names


def inject_adapter(network: Network, settings: Settings) -> None:
    """Add float32 LoRA weights to `network` and freeze the rest of it."""
    names = [name for name in targeted_layers(network, settings) if name not in settings.get(SKIPPED, ())]
    options = {name: value for name, value in settings.items() if name not in (*_SELECTING, SKIPPED, SCALED)}
    transposed = any(isinstance(module, Conv1D) for module in network.modules())
    inject_adapter_in_model(
        LoraConfig(**copy.deepcopy(options), target_modules=names, fan_in_fan_out=transposed), network
    )
    for module in network.modules():
        if isinstance(module, lora.LoraLayer):
            if type(module) is not lora.Linear and type(module).__name__ not in _BITSANDBYTES_LAYERS:
                raise ValueError(f"LoRA on {type(module).__name__} layers is not supported. Target plain linear ones.")
            module.__class__ = ScaledLoraLinear  # type: ignore[assignment]
            vars(module)["is_scaled"] = settings.get(SCALED, True)
            for factor in (module.lora_A, module.lora_B):
                factor.float()
                if has_offloaded_params(module.base_layer):  # peft has put it on no device, with the base weight
                    factor.to_empty(device=execution_device(module.base_layer))


class _Recompute:
    """Wraps activation checkpointing, so that a layer is rerun with the same 1 - T as in its first run."""

    def __init__(self, checkpoint: Callable[..., object]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, layer: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        call = current.call

        def run(*args: Any, **kwargs: Any) -> object:
            with conditioned(call):
                return layer(*args, **kwargs)

        return self.checkpoint(run, *args, **kwargs)


def keep_strength_in_recomputation(network: nn.Module) -> None:
    for module in network.modules():
        checkpoint = vars(module).get("_gradient_checkpointing_func")
        if checkpoint is not None and not isinstance(checkpoint, _Recompute):
            vars(module)["_gradient_checkpointing_func"] = _Recompute(checkpoint)


# ---- lhts_hf.model.prefix ----

"""Place the temperature prefix in a batch.

The prefix is wherever the position is 0. By default that is each row's own first token, and the batch is unchanged.

A model may have a start token, as the paper's does. If any row lacks it, the batch gains a column on the left, and each
such row unmasks the slot just before its first token. Dropping the first column gives back the caller's layout.
"""

from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache


class Rows(NamedTuple):
    """A batch in which every row begins with the start token, if the model has one."""

    input_ids: Tensor
    attention_mask: Tensor
    added: Tensor  # (rows,): whether the row's start token was added

    @property
    def shift(self) -> int:
        """The number of columns that were added, which is 0 or 1."""
        return int(self.added.any())

    def at(self, temperatures: Tensor) -> "Prompts":
        return Prompts(self.input_ids, self.attention_mask, temperatures)


class Prompts(NamedTuple):
    """A left-padded batch to continue. Each row has its long horizon temperature, and any start token."""

    input_ids: Tensor
    attention_mask: Tensor
    temperatures: Tensor

    def take(self, rows: Tensor) -> "Prompts":
        return Prompts(self.input_ids[rows], self.attention_mask[rows], self.temperatures[rows])

    def padded_to(self, width: int) -> "Prompts":
        before = (width - self.input_ids.shape[1], 0)
        return Prompts(pad(self.input_ids, before), pad(self.attention_mask, before), self.temperatures)

    def unpadded(self) -> list[tuple[list[int], float]]:
        """Return each row's tokens and temperature."""
        rows = zip(*(part.tolist() for part in self), strict=True)
        return [(list(compress(ids, mask)), temperature) for ids, mask, temperature in rows]


def positions_of(attention_mask: Tensor) -> Tensor:
    return (attention_mask.long().cumsum(1) - 1).masked_fill(attention_mask == 0, 0)


def unmask_slots(attention_mask: Tensor, added: Tensor) -> Tensor:
    """Add a column to the mask, and unmask the place before the first token of each row in `added`."""
    if not added.any():
        return attention_mask
    slot = (attention_mask.cumsum(1) == 0).sum(1, keepdim=True)
    return pad(attention_mask, (1, 0)).scatter(1, slot, added[:, None].to(attention_mask.dtype))


def add_start_tokens(input_ids: Tensor, attention_mask: Tensor | None, start_token_id: int | None) -> Rows:
    """Give every row a start token. The first token is found by the mask, as pad and start may share an id."""
    if input_ids.ndim != 2:
        raise ValueError(f"`input_ids` must have the shape (rows, length), not {tuple(input_ids.shape)}.")
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
    if mask.shape != input_ids.shape:
        raise ValueError(
            f"`attention_mask` must have the shape of `input_ids`, {tuple(input_ids.shape)}, not {tuple(mask.shape)}."
        )
    if start_token_id is None:
        if not mask.any(1).all():
            raise ValueError(
                "A prompt is empty, and no BOS or EOS token stands in for it. Give each row at least one token, or "
                "give the model a `start_token_id`."
            )
        return Rows(input_ids.long(), mask, mask.new_zeros(len(mask), dtype=torch.bool))
    added = ~((mask.cumsum(1) == 1) & (mask == 1) & (input_ids == start_token_id)).any(1)
    mask = unmask_slots(mask, added)
    input_ids = pad(input_ids.long(), (mask.shape[1] - input_ids.shape[1], 0))
    return Rows(input_ids.masked_fill(positions_of(mask) == 0, start_token_id), mask, added)


def fill_empty_prompts(input_ids: Tensor, attention_mask: Tensor, empty_prompt: list[int]) -> tuple[Tensor, Tensor]:
    """Put the token of `empty_prompt` into the last column of each left-padded row that has no token."""
    if not empty_prompt or input_ids.ndim != 2 or attention_mask.shape != input_ids.shape:
        return input_ids, attention_mask  # `add_start_tokens` says what is wrong
    if not input_ids.shape[1]:
        input_ids, attention_mask = pad(input_ids, (1, 0)), pad(attention_mask, (1, 0))
    is_filled = torch.zeros_like(input_ids, dtype=torch.bool)
    is_filled[:, -1] = ~attention_mask.bool().any(1)
    return input_ids.masked_fill(is_filled, empty_prompt[0]), attention_mask.masked_fill(is_filled, 1)


def pad_left(prompts: list[list[int]], start_token_id: int | None, device: torch.device | str = "cpu") -> Rows:
    """Turn token lists into one left-padded batch, in which each row has any start token."""
    width = max(map(len, prompts))
    input_ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], dtype=torch.long, device=device)
    lengths = torch.tensor([len(row) for row in prompts], device=device)
    return add_start_tokens(input_ids, torch.arange(width, device=device) >= width - lengths[:, None], start_token_id)


def check_context(needed: int, limit: int | None, remedy: str) -> None:
    if limit is not None and needed > limit:
        raise ValueError(
            f"This needs {needed} positions, counting any start token or temperature prefix, but the model's context "
            f"holds {limit}. {remedy}"
        )


def check_position_ids(position_ids: Tensor | None, attention_mask: Tensor) -> None:
    """Accept only positions that count the mask's tokens or columns. `attention_mask` includes any cached tokens."""
    if position_ids is None:
        return
    width = position_ids.shape[-1]
    padding = attention_mask[:, -width:] == 0
    for expected in (positions_of(attention_mask), positions_of(torch.ones_like(attention_mask))):
        if ((position_ids == expected[:, -width:]) | padding).all():
            return
    raise ValueError(
        "Packed rows and custom `position_ids` are not supported, because each sequence needs its own temperature "
        "prefix. Give one sequence per row, with padding and an `attention_mask`."
    )


def mark_cache(cache: Cache | None, added: Tensor, temperatures: Tensor) -> None:
    """Note on a cache which prefixes it holds, so that a later call can continue it."""
    if cache is not None:
        vars(cache)["lhts_prefix"] = (added, temperatures)


def cached_slots(cache: Cache | None, temperatures: Tensor) -> Tensor | None:
    """Return which rows of a continued cache had their start token added, or None if the cache is empty."""
    if cache is None or cache.get_seq_length() == 0:
        return None
    if not hasattr(cache, "lhts_prefix"):
        raise ValueError("This `cache` holds no temperature prefix. Pass one that this model returned, or none.")
    added, cached = (part.repeat_interleave(len(temperatures) // len(part)) for part in cache.lhts_prefix)
    if not torch.equal(cached, temperatures):
        raise ValueError(
            f"This `cache` was built with long_horizon_temperature={[round(t, 6) for t in cached.tolist()]}. "
            "Continue it with the same rows and temperatures, or start without it."
        )
    return added


# ---- lhts_hf.model.rope ----

"""Rotary position embeddings (RoPE) whose frequencies depend on a sequence's length.

transformers picks one set of frequencies for a whole batch, from its longest row, and stores it in the model. Inside
`own_frequencies`, each row gets those of the stock model run on that row alone, and nothing stored is read.

LongRoPE (Phi-3.5, Phi-4) switches the frequencies of all of a row's tokens once the row passes a length, so a row that
passes it has to be run again without its cache. Dynamic RoPE changes only beyond the context, which is refused.
"""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn


_current = threading.local()  # its `call` is the `_RopeState` that this thread is in


class _RopeState(NamedTuple):
    switch: int
    is_long: Tensor  # (rows,)


class VaryingRope(NamedTuple):
    """A network's frequencies change for rows of more than `switch` tokens. Such rows are refused unless `can_pass`."""

    switch: int
    can_pass: bool

    @classmethod
    def of(cls, network: Network) -> Self | None:
        """Return None if the frequencies are fixed. Otherwise this also hooks the network's rotary layers, once."""
        config = network.config.get_text_config()
        settings = getattr(config, "rope_parameters", None) or {}
        by_layer_type = [value for value in settings.values() if isinstance(value, dict)] or [settings]
        kinds = [(str(each.get("rope_type")), each) for each in by_layer_type]
        switches = {each["original_max_position_embeddings"] for kind, each in kinds if kind == "longrope"}
        limits = {config.max_position_embeddings for kind, _ in kinds if "dynamic" in kind}
        if not switches and not limits:
            return None
        layers = [layer for layer in network.modules() if hasattr(layer, "rope_type") and layer._buffers]
        for layer in layers:
            if _embed_by_row not in layer._forward_hooks.values():
                layer.register_forward_hook(_embed_by_row, with_kwargs=True)
        return cls(min(switches | limits), can_pass=bool(layers) and len(switches) == 1 and not limits)

    def outdates_cache(self, new_positions: Tensor) -> bool:
        """Return whether new tokens, (rows, length), take a row past `switch` whose cache was made before it."""
        cached = new_positions[:, 0]
        return bool(((cached > 0) & (cached <= self.switch) & (new_positions.amax(1) >= self.switch)).any())

    def without_outdated_cache(self, input_ids: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """Change the options of `prepare_inputs_for_generation` to run whole rows, if one passes `switch`."""
        cache = options.get("cache")
        mask = options.get("attention_mask")
        cached = 0 if cache is None else int(cache.get_seq_length())
        has_whole_rows = cached < input_ids.shape[1] and (mask is None or mask.shape == input_ids.shape)
        positions = positions_of(torch.ones_like(input_ids) if mask is None else mask)
        if has_whole_rows and self.outdates_cache(positions[:, cached:]):
            return {**options, "cache": None, "next_sequence_length": None}
        return options

    @contextmanager
    def own_frequencies(self, position_ids: Tensor, has_cache: bool) -> Iterator[None]:
        """Give each row its own frequencies during one call of the network, in this thread."""
        is_long = position_ids.amax(1) >= self.switch
        cause = f"This model's rotary embeddings (RoPE) change when a row passes {self.switch:,} tokens"
        if not self.can_pass and is_long.any():
            raise ValueError(f"{cause}, in a way that is not supported. Use shorter rows.")
        if has_cache and self.outdates_cache(position_ids):
            raise ValueError(f"{cause}, so that row's cache no longer holds. Give the whole rows, with no `cache`.")
        _current.call = _RopeState(self.switch, is_long)
        try:
            yield
        finally:
            _current.call = None


def _as_loaded(layer: nn.Module) -> nn.Module:
    """Copy a rotary layer with the frequencies that it was loaded with. A call may change the copy."""
    private = copy.copy(layer)
    private._buffers = dict(layer._buffers)
    for name, value in list(layer.named_buffers(recurse=False)):
        if name.endswith("original_inv_freq"):
            private._buffers[name.replace("original_", "")] = value.clone()
    return private


def _embed_by_row(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Return a forward hook that runs the stock layer once for the short rows and once for the long ones."""
    if (call := getattr(_current, "call", None)) is None:
        return output

    def embed(x: Tensor, position_ids: Tensor, *rest: Any, **options: Any) -> Any:
        forward = type(layer).forward
        short = forward(_as_loaded(layer), x, position_ids.clamp(max=call.switch - 1), *rest, **options)
        long = forward(_as_loaded(layer), x, position_ids, *rest, **options)
        is_long = call.is_long.to(x.device)[:, None, None]
        if isinstance(short, Tensor):
            return torch.where(is_long, long, short)
        return tuple(torch.where(is_long, *pair) for pair in zip(long, short, strict=True))

    return embed(*args, **kwargs)


# ---- lhts_hf.model.policy ----

"""Run p or q_T for hidden states and next-token probabilities, through one interface."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast


_Value = TypeVar("_Value")


@dataclass
class Policy:
    """A distribution over next tokens, for rows that each have a long horizon temperature.

    With only a `network` it is that stock model, whatever the temperatures: this is p. The other parts make it q_T.
    Get one from `model.reference()` or `model.policy()`, and again after the weights, device or precision change.
    """

    network: Network
    prefix: TemperaturePrefix | None = None
    lookahead: Lookahead | None = None
    myopic_skip: bool = False
    start_token_id: int | None = None  # This replaces whatever id is at position 0.
    is_base_at_one: bool = True  # This says that at T = 1 the other parts change nothing.
    merged: Merged | None = None  # weights that hold the adapter at the rows' one temperature

    _products: FrozenLinear = field(default_factory=FrozenLinear)

    @cached_property
    def device(self) -> torch.device:
        """The device that takes the network's inputs."""
        return execution_device(self.network.get_input_embeddings())

    def place(self, value: _Value) -> _Value:
        """Copy a tensor to `device`, without waiting where that is safe. Other values pass through."""
        return to_device(value, self.device) if isinstance(value, Tensor) else value  # type: ignore[return-value]

    def fast_products(self) -> AbstractContextManager[object]:
        """Return a context that speeds up passes with no gradient. It does nothing where it would only add overhead."""
        is_cpu_float32 = self.device.type == "cpu" and self._dtype == torch.float32
        can_help = (is_cpu_float32 or autocast_dtype(self.device)) and self._has_large_weights
        return self._products if can_help else nullcontext()

    @cached_property
    def _dtype(self) -> torch.dtype:
        return self.network.dtype

    @cached_property
    def _has_large_weights(self) -> bool:
        return has_large_weights(self.network)

    @cached_property
    def head(self) -> OutputHead:
        return OutputHead.of(self.network)

    @cached_property
    def rope(self) -> VaryingRope | None:
        return VaryingRope.of(self.network)

    def prepare_inputs(self, input_ids: Tensor, **options: Any) -> dict[str, Any]:
        """Call the network's `prepare_inputs_for_generation`, without the cache if RoPE has made that out of date."""
        if self.rope is not None:
            options = self.rope.without_outdated_cache(input_ids, options)
        return self.network.prepare_inputs_for_generation(input_ids, **options)

    def _run(self, module: torch.nn.Module, position_ids: Tensor, **inputs: Any) -> Any:
        if self.rope is None:
            return call_with_positions(module, position_ids, **inputs)
        with self.rope.own_frequencies(position_ids, has_cache=inputs.get("cache") is not None):
            return call_with_positions(module, position_ids, **inputs)

    def _call(
        self, module: torch.nn.Module, input_ids: Tensor, position_ids: Tensor, temperatures: Tensor, **kwargs: Any
    ) -> Any:
        """Call the network or its body, with the prefix wherever the position is 0."""
        if self.prefix is None:
            return self._run(module, position_ids, input_ids=input_ids, **kwargs)
        is_prefix = position_ids == 0
        if self.start_token_id is not None:
            input_ids = input_ids.masked_fill(is_prefix, self.start_token_id)
        if self.network.training:
            keep_strength_in_recomputation(self.network)
        strength = 1 - temperatures  # in float32: bf16 cannot tell 0.999 from 1
        with conditioned(Conditioning(strength, self.prefix, is_prefix, self.merged)):
            return self._run(module, position_ids, input_ids=input_ids, **kwargs)

    def body(
        self, input_ids: Tensor, position_ids: Tensor, temperatures: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPast:
        """Run everything before the output layer. `kwargs` go to the network, such as `attention_mask` and `cache`."""
        output = self._call(body_of(self.network), input_ids, position_ids, temperatures, **kwargs)
        if self.lookahead is not None:
            output.last_hidden_state = self.lookahead(output.last_hidden_state, 1 - temperatures)
        return output

    def hidden_states(self, input_ids: Tensor, attention_mask: Tensor, temperatures: Tensor) -> Tensor:
        """Return the last hidden state after each token, (rows, length, width), from one pass with no cache."""
        columns = None
        if not traits_of(self.network).pads:  # padding on the right is read by no token, and so needs no mask
            columns = positions_of(attention_mask)
            order = (attention_mask == 0).long().argsort(dim=1, stable=True)
            input_ids = input_ids.gather(1, order[:, : int(columns.max()) + 1])
            attention_mask = torch.ones_like(input_ids)
        inputs = {"attention_mask": mask_if_padded(attention_mask), "use_cache": False}
        output = self.body(input_ids, positions_of(attention_mask), temperatures.to(input_ids.device), **inputs)
        hidden = output["last_hidden_state"].to(input_ids.device)
        return hidden if columns is None else hidden.take_along_dim(columns[..., None], 1)

    def logit_scale(self, temperatures: Tensor) -> Tensor:
        """Return the factor on the output layer's logits, which is 1/T with the myopic skip and otherwise 1."""
        return 1 / temperatures if self.myopic_skip else torch.ones_like(temperatures)

    def normalize(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """Turn the head's logits, (rows, vocabulary), into log-probabilities."""
        if self.myopic_skip:
            logits = logits * self.logit_scale(temperatures.to(logits.device))[:, None]
        return logits.log_softmax(-1)

    def predict(
        self, input_ids: Tensor, position_ids: Tensor, temperatures: Tensor, logits_to_keep: int | Tensor, **kwargs: Any
    ) -> CausalLMOutputWithPast:
        """Return float32 logits as a stock model does. This works even for a model that `head` does not support."""
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        if self.lookahead is None:
            kwargs["logits_to_keep"] = logits_to_keep
            output = self._call(self.network, input_ids, position_ids, temperatures, **kwargs)
            is_whole = output.logits.shape[1] == input_ids.shape[1]  # a few families ignore `logits_to_keep`
            is_ignored = is_whole and (isinstance(kept, slice) or len(kept) != input_ids.shape[1])
            logits = (output.logits[:, kept] if is_ignored else output.logits).float()
        else:
            output = self.body(input_ids, position_ids, temperatures, **kwargs)
            layer = self.network.get_output_embeddings()
            logits = layer(output["last_hidden_state"].to(input_ids.device)[:, kept].to(layer.weight.dtype)).float()
            logits = LogitFinish.of(self.network.config.get_text_config())(logits)
        logits = logits.to(input_ids.device) * self.logit_scale(temperatures.to(input_ids.device))[:, None, None]
        rest = {name: output.get(name) for name in ("cache", "hidden_states", "attentions")}
        return CausalLMOutputWithPast(logits=logits, **rest)


class Model(Protocol):
    """The part of `LHTSForCausalLM` that decoding uses."""

    config: LHTSConfig

    @property
    def end_token_ids(self) -> list[int]: ...

    def reference(self) -> Policy: ...

    def policy(self) -> Policy: ...


# ---- lhts_hf.sampling.loop ----

"""The decoding loop: methods choose tokens, a predictor runs them, and work can join at any step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor


State = TypeVar("State")
Reads = Literal["base", "trained", "both"]  # which predictions a method needs: those of p, of q_T, or of both
_Path = int | tuple[Any, int]  # a prompt's place in its batch, or a shorter path and the token that follows it
_OVERFLOWED = "The model's predictions for this prompt are not finite. Check its weights, and avoid float16."


class Prediction(NamedTuple):
    """Next-token log-probabilities for each running row.

    `log_p` is the base model's and `log_q` is the trained model's. If a row runs only one model, both hold that model's
    output.
    """

    hidden: Tensor  # (rows, width): the state that `log_p` was made from. Other engines than torch give a width of 0.
    log_p: Tensor  # (rows, vocabulary)
    log_q: Tensor
    temperatures: Tensor  # (rows,), on the same device


class Extension(NamedTuple):
    """The rows that go on. Row i is the running row `parents[i]` followed by `tokens[i]`. Both are on the CPU."""

    parents: Tensor
    tokens: Tensor


NO_EXTENSION = Extension(torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long))


class Start(NamedTuple):
    """Prompts that join the running rows."""

    prompts: Prompts  # on the CPU
    reads: Reads
    branches: int  # the most rows that each can grow into
    padding: int = 0  # how many more columns they may be padded by, to share a batch with other starts


class Predictor(Protocol):
    """An engine that holds sequences and predicts their next tokens. Methods know nothing else of a model."""

    def advance(self, extension: Extension, starts: Sequence[Start]) -> Prediction:
        """Replace the rows by those of `extension` and then those of `starts`, and predict for each.

        A row that is no parent is dropped, and one that is a parent several times forks.
        """

    def clear(self) -> None:
        """Forget all rows and all that is cached."""


class Method(Protocol[State]):
    """A method chooses the next tokens for a batch of prompts, from the predictions for its rows."""

    branches: int  # the most rows that one prompt can have at once

    def init(self, prompts: Prompts) -> State: ...

    def step(self, state: State, prediction: Prediction) -> tuple[State, Extension]: ...


@dataclass(eq=False)
class Run(Generic[State]):
    """Holds the progress of one method on its prompts."""

    method: Method[State]
    state: State
    start: Start
    extension: Extension = NO_EXTENSION  # what its last step chose. The parents count among all rows of the loop.
    error: Exception | None = None
    paths: list[_Path] = field(default_factory=list)  # the tokens of each running row, in case they must run again

    @property
    def has_ended(self) -> bool:
        return len(self.extension.tokens) == 0

    def restart(self) -> Start:
        """Return the running rows as new prompts, each with the tokens that it has been given so far."""
        sources, replies = [], []
        for path in self.paths:
            tokens = []
            while isinstance(path, tuple):
                path, token = path
                tokens.append(token)
            sources.append(path)
            replies.append(tokens[::-1])
        ids, mask, temperatures = self.start.prompts.take(torch.tensor(sources))
        new = torch.tensor(replies, dtype=ids.dtype)
        prompts = Prompts(torch.cat([ids, new], 1), torch.cat([mask, mask.new_ones(new.shape)], 1), temperatures)
        most_rows = len(self.start.prompts.input_ids) * self.start.branches
        return Start(prompts, self.start.reads, math.ceil(most_rows / len(sources)))


class DecodingLoop:
    """Runs any number of methods side by side, with one call of the predictor a step.

    A run that fails ends with its `error`, and the others go on. That holds even if it spoils the pass that they share,
    by an exception or by values that overflow: the loop then drops the KV cache, and runs the others' rows again.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._waiting: list[Run[Any]] = []
        self._running: list[Run[Any]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, method: Method[State], prompts: Prompts, reads: Reads = "base", padding: int = 0) -> Run[State]:
        """Have `method` start on `prompts` at the next step."""
        prompts = Prompts(*(part.cpu() for part in prompts))
        start = Start(prompts, reads, method.branches, padding)
        run = Run(method, method.init(prompts), start, paths=list(range(len(prompts.input_ids))))
        self._waiting.append(run)
        return run

    def cancel(self, run: Run[Any]) -> None:
        self._waiting = [other for other in self._waiting if other is not run]
        self._running = [other for other in self._running if other is not run]

    def step(self) -> list[Run[Any]]:
        """Give every run one step, and return them all, with those that have just ended or failed."""
        running, joining = self._running, self._waiting
        runs = running + joining
        if not runs:
            return []
        extensions = [NO_EXTENSION, *(run.extension for run in running)]
        self._waiting = []
        self._running = []
        for run in runs:
            run.extension = NO_EXTENSION
        try:
            prediction = self._predict(Extension(*map(torch.cat, zip(*extensions, strict=True))), running, joining)
        except Exception as error:  # such as a lack of memory, or a server that is down
            self.predictor.clear()
            for run in runs:
                run.error = run.error or error
            return runs

        first = 0
        for run in [run for run in runs if run.error is None]:
            size = len(run.paths)
            try:
                own = Prediction(*(part[first : first + size] for part in prediction))
                run.state, (parents, tokens) = run.method.step(run.state, own)
                steps = zip(parents.tolist(), tokens.tolist(), strict=True)
                run.paths = [(run.paths[parent], token) for parent, token in steps]
                run.extension = Extension(parents + first, tokens)
            except Exception as error:
                run.error = error
            first += size
        self._running = [run for run in runs if not run.has_ended]
        if not self._running and any(run.error for run in runs):  # the cache may hold values that are not finite
            self.predictor.clear()
        return runs

    def _predict(self, extension: Extension, running: list[Run[Any]], joining: list[Run[Any]]) -> Prediction:
        """Predict for the rows of all runs. If some spoil the pass, give those an `error` and predict for the rest."""
        runs = running + joining
        try:
            prediction = self.predictor.advance(extension, [run.start for run in joining])
        except Exception as error:
            if not joining or len(runs) == 1:
                raise
            self._try_alone(joining)
            if not any(run.error for run in joining):  # each can run alone, so there is no room for them together
                for run in joining:
                    run.error = error
        else:
            if len(runs) == 1:  # its method checks the values, when it reads them
                return prediction
            is_spoiled = _not_finite(prediction).split([len(run.paths) for run in runs])
            if not (suspects := [run for run, rows in zip(runs, is_spoiled, strict=True) if rows.any()]):
                return prediction
            self._try_alone(suspects)  # in a shared attention, one row's NaN reaches the others through the mask
        if not (healthy := [run for run in runs if run.error is None]):
            raise cast(Exception, runs[0].error)
        self.predictor.clear()
        return self.predictor.advance(NO_EXTENSION, [run.restart() for run in healthy])

    def _try_alone(self, runs: list[Run[Any]]) -> None:
        """Run the rows of each run by themselves, in an empty cache, and give an `error` to the runs that fail."""
        for run in runs:
            self.predictor.clear()
            try:
                if _not_finite(self.predictor.advance(NO_EXTENSION, [run.restart()])).any():
                    run.error = FloatingPointError(_OVERFLOWED)
            except Exception as error:
                run.error = error


def _not_finite(prediction: Prediction) -> Tensor:
    """Mark the rows that overflowed, on the CPU. Normalising spreads a NaN over its row, so one column shows it."""
    return (prediction.log_p[:, 0] + prediction.log_q[:, 0]).isnan().cpu()


def run_alone(
    method: Method[State],
    prompts: Prompts,
    predictor: Predictor,
    reads: Reads = "base",
    on_step: Callable[[State], None] | None = None,
) -> State:
    """Run one method until it extends no row, and return its last state."""
    loop = DecodingLoop(predictor)
    run = loop.add(method, prompts, reads)
    while loop.step():
        if run.error is not None:
            raise run.error
        if on_step is not None:
            on_step(run.state)
    return run.state


# ---- lhts_hf.sampling.vocabulary ----

"""Small functions of next-token distributions, each (rows, vocabulary)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def temper(log_probs: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """Return the myopic distribution log m, and its log normaliser log S, which is (rows,)."""
    powered = log_probs / temperatures[:, None]
    log_myopic = powered.log_softmax(-1)
    return log_myopic, powered.amax(-1) - log_myopic.amax(-1)


def pick(values: Tensor, tokens: Tensor) -> Tensor:
    return values.gather(-1, tokens[..., None]).squeeze(-1)


def invert(cumulative: Tensor, fractions: Tensor) -> Tensor:
    """Find the entries at which cumulative sums pass these fractions of their totals. Both are (rows, any number)."""
    total = cumulative[:, -1:]
    levels = torch.minimum(fractions.to(total) * total, torch.nextafter(total, torch.zeros_like(total)))
    return torch.searchsorted(cumulative, levels, right=True).clamp(max=cumulative.shape[1] - 1)


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Draw one entry from each row, with one number of `uniforms`, from 0 to 1, for each row.

    Unlike `torch.multinomial` this needs one random number for a token, not one for each entry of the vocabulary.
    """
    return invert(probabilities.cumsum(-1), uniforms[:, None])[:, 0]


def is_end(tokens: Tensor, end_token_ids: Sequence[int]) -> Tensor:
    return torch.isin(tokens, torch.tensor(list(end_token_ids), dtype=tokens.dtype, device=tokens.device))


# ---- lhts_hf.sampling.resampling ----

"""Choosing at most K different items so that each keeps its expected weight (Fearnhead and Clifford, 2003).

An item of priority s is kept with chance min(1, s / threshold), and its weight is divided by that chance. The
tensors here have one row for each pool, and are float64 on the CPU, except for those as wide as the vocabulary.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


_NEGLIGIBLE = -80.0  # exp of less is denormal in float32, which is slow


def log_threshold(log_items: Tensor, log_rest: Tensor, size: int) -> Tensor:
    """Return the threshold at which the chances sum to `size`, or -inf if all items fit, (pools,).

    `log_items`, (pools, items), holds the `size` largest priorities and any others. `log_rest` is the total of those
    left out. If c items are certain, the others share size - c places; the right c gives the lowest threshold.
    """
    log_items = pad(log_items, (0, size), value=-math.inf)
    largest, places = log_items.topk(size)
    beyond = torch.logaddexp(log_items.scatter(1, places, -math.inf).logsumexp(1), log_rest)
    totals = torch.logaddexp(largest.flip(1).logcumsumexp(1).flip(1), beyond[:, None])
    thresholds = totals - torch.arange(size, 0, -1, dtype=totals.dtype).log()
    return thresholds.amin(1).masked_fill(beyond == -math.inf, -math.inf)


def log_chances(log_priorities: Tensor, threshold: Tensor) -> Tensor:
    """Return each item's log chance of being kept, log min(1, priority / threshold). A priority of 0 gives -inf."""
    return (log_priorities - threshold).clamp(max=0).masked_fill(log_priorities == -math.inf, -math.inf)


def systematic(counts: Tensor, offsets: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lay the expected `counts` end to end, and put `size` points on them, 1 apart, from `offsets` in [0, 1).

    Returns, each (pools, size): the item under each point, how far into it the point is as a share of its count,
    and whether there is an item there at all.
    """
    ends = counts.cumsum(1)
    points = torch.arange(size, dtype=ends.dtype) + offsets[:, None]
    items = torch.searchsorted(ends, points, right=True).clamp(max=ends.shape[1] - 1)
    depths = 1 - (ends.gather(1, items) - points) / counts.gather(1, items)
    return items, depths.nan_to_num(0).clamp(0, 1), points < ends[:, -1:]


def thin(log_weights: Tensor, size: int, offsets: Tensor, log_floor: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Keep at most `size` items, by weight. Returns their places and new log weights, which are -inf in empty slots.

    With `log_floor`, the threshold is at least that, so that light items go even if there is room for them.
    """
    threshold = log_threshold(log_weights, torch.full_like(offsets, -math.inf), size)
    if log_floor is not None:
        threshold = torch.maximum(threshold, log_floor)
    items, _, filled = systematic(log_chances(log_weights, threshold[:, None]).exp(), offsets, size)
    return items, torch.maximum(log_weights.gather(1, items), threshold[:, None]).masked_fill(~filled, -math.inf)


class Candidates(NamedTuple):
    """Each running row's next tokens, on the device. The likeliest are listed, and all others form the tail."""

    tokens: Tensor  # (rows, likeliest)
    log_scores: Tensor  # (rows, likeliest + 1), with the tail's total last
    tail: Tensor  # (rows, vocabulary): cumulative sums over the tokens of the tail


def find_candidates(log_scores: Tensor, size: int) -> Candidates:
    """List each row's `size` likeliest tokens, since no more than that many can be certain to be kept."""
    largest, tokens = log_scores.topk(min(size, log_scores.shape[1]))
    unit = largest[:, -1:].nan_to_num(neginf=0)  # the tail's own scale, as it may be far below the likeliest
    tail = (log_scores - unit).scatter_(1, tokens, -math.inf)
    tail = torch.threshold_(tail, _NEGLIGIBLE, -math.inf).exp_().cumsum_(1)
    return Candidates(tokens, torch.cat([largest, unit + tail[:, -1:].log()], 1), tail)


class Survivors(NamedTuple):
    """The children that were kept. Each is (pools, size)."""

    filled: Tensor  # whether the slot has a child. If not, the other fields mean nothing.
    parents: Tensor  # the slot of the child's parent
    ranks: Tensor  # the child's column in `Candidates.log_scores`
    depths: Tensor  # for a child in a tail, how far into the tail it is
    log_threshold: Tensor  # (pools, 1)


def choose_children(log_priorities: Tensor, log_floor: Tensor, offsets: Tensor) -> Survivors:
    """Choose among the candidates of all of a pool's slots: `log_priorities` is (pools, size, likeliest + 1).

    The threshold is at least `log_floor`, which leaves slots empty where the model is sure. A pool that has room for
    all of its children keeps them all.
    """
    _, size, width = log_priorities.shape
    named = log_priorities[..., :-1]
    tails = log_priorities[..., -1:]
    threshold = log_threshold(named.flatten(1), tails.logsumexp((1, 2)), size)
    threshold = torch.where(threshold == -math.inf, threshold, torch.maximum(threshold, log_floor))[:, None, None]
    # No token of a tail is certain, so a tail expects its total over the threshold, which may be several children.
    counts = torch.cat([log_chances(named, threshold), (tails - threshold).nan_to_num(-math.inf)], 2).exp()
    items, depths, filled = systematic(counts.flatten(1), offsets, size)
    return Survivors(filled, items // width, items % width, depths, threshold[:, 0])


def chosen_tokens(candidates: Candidates, choice: Survivors, rows: Tensor) -> Tensor:
    """Return the token of each filled slot, on the device. `rows` is the running row of each one's parent."""
    slots = choice.filled.nonzero()[:, 1]
    depths = torch.zeros(len(candidates.tail), choice.filled.shape[1])
    depths[rows, slots] = choice.depths[choice.filled].float()
    device = candidates.tail.device
    rows, slots, ranks = to_device(torch.stack([rows, slots, choice.ranks[choice.filled]]), device)
    from_tail = invert(candidates.tail, to_device(depths, device))[rows, slots]
    return pick(torch.cat([candidates.tokens[rows], from_tail[:, None]], 1), ranks)


# ---- lhts_hf.sampling.pools ----

"""Pools hold up to K weighted outputs for each prompt. Nothing that is done to them here needs the model."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


NO_TOKEN = -1
ROOT = 0  # the id of the empty output
REJECTED = -1e9  # This is added to the log weight of an output that a reward has rejected. See steering.py.
_ID_BLOCKS = itertools.count(2**24, 2**24)  # each `Pool.extend` numbers its slots from the next of these

OutputKey = tuple[int, int]  # the place of a prompt in its batch, and the id of an output for it


class Link(NamedTuple):
    """An output, with the output that it grew from and the token that was added."""

    key: OutputKey
    parent: OutputKey
    token: int


class Pool(NamedTuple):
    """The outputs of a batch of prompts, in a fixed number of slots for each prompt. All tensors are on the CPU.

    A slot is empty if its log weight is -inf, and its other values then mean nothing.

    An output keeps its id when it moves to another slot or pool. So whoever keeps something for each output, such as
    its text, can carry that from parent to child with `links`, and never has to read all of its tokens.
    """

    tokens: Tensor  # (pools, slots, steps): the new tokens, and NO_TOKEN after an output's end
    log_weights: Tensor  # (pools, slots), float64
    log_probs: Tensor  # (pools, slots): log p of the new tokens
    ids: Tensor  # (pools, slots)
    parent_ids: Tensor  # (pools, slots): the id that the output had before its last token

    @classmethod
    def empty(cls, pools: int, size: int) -> "Pool":
        nothing = torch.full((pools, size), -math.inf, dtype=torch.float64)
        roots = torch.full((pools, size), ROOT)
        return cls(torch.zeros(pools, size, 0, dtype=torch.long), nothing, torch.zeros_like(nothing), roots, roots)

    @classmethod
    def root(cls, pools: int, size: int) -> "Pool":
        """Return pools that each hold the empty output, in their first slot."""
        root = cls.empty(pools, size)
        root.log_weights[:, 0] = 0
        return root

    @property
    def rows(self) -> Tensor:
        """Each filled slot's place among the filled slots of all pools, which is its running row."""
        return self.filled.flatten().cumsum(0).view_as(self.log_weights) - 1

    @property
    def filled(self) -> Tensor:
        return self.log_weights > -math.inf

    @property
    def accepted(self) -> Tensor:
        """Which slots are filled with an output that no reward has rejected."""
        return self.log_weights > REJECTED / 2

    @property
    def all_rejected(self) -> Tensor:
        """Which pools hold no accepted output, (pools,)."""
        return ~self.accepted.any(1)

    @property
    def log_total(self) -> Tensor:
        return self.log_weights.logsumexp(1)

    def output_keys(self) -> list[OutputKey]:
        """Return the key of each filled slot's output. For a live pool this is the order of the running rows."""
        filled = self.filled
        return list(zip(filled.nonzero()[:, 0].tolist(), self.ids[filled].tolist(), strict=True))

    def links(self) -> list[Link]:
        """Return each filled slot's parent and last token. An output that ended in an earlier step has NO_TOKEN."""
        filled = self.filled
        tokens = self.tokens[..., -1][filled].tolist()
        steps = zip(self.output_keys(), self.parent_ids[filled].tolist(), tokens, strict=True)
        return [Link(key, (key[0], parent), token) for key, parent, token in steps]

    def since(self, step: int) -> "Pool":
        """Return the outputs without their first `step` tokens."""
        return self._replace(tokens=self.tokens[..., step:])

    def only(self, keep: Tensor) -> "Pool":
        """Empty the slots where `keep` is False. A `keep` of shape (pools, 1) empties whole pools."""
        return self._replace(log_weights=self.log_weights.masked_fill(~keep, -math.inf))

    def take(self, slots: Tensor) -> "Pool":
        pools = torch.arange(len(slots))[:, None]
        return Pool(*(part[pools, slots] for part in self))

    def of_prompt(self, index: int) -> "Pool":
        return Pool(*(part[index : index + 1] for part in self))

    def best(self, count: int) -> "Pool":
        """Return the `count` heaviest slots of each pool, heaviest first."""
        return self.take(self.log_weights.argsort(dim=1, descending=True, stable=True)[:, :count])

    def normalized(self) -> "Pool":
        """Return ended outputs with weights that sum to 1, and with no more columns than the longest needs.

        Rejected outputs are left out, unless their pool has no other.
        """
        if not self.filled.any(1).all():
            raise ValueError("All particles were left with no token to draw. Loosen the options that forbid tokens.")
        kept = self.only(self.accepted | self.all_rejected[:, None])
        tokens = kept.tokens.masked_fill(~kept.filled[..., None], NO_TOKEN)
        longest = int((tokens != NO_TOKEN).sum(2).max())
        return self._replace(tokens=tokens[..., :longest], log_weights=kept.log_weights.log_softmax(1))

    def extend(self, tokens: Tensor, log_weights: Tensor, log_probs: Tensor) -> "Pool":
        """Append one token, of these log-probabilities, to each slot, and give the slots new weights."""
        ids = torch.where(tokens == NO_TOKEN, self.ids, next(_ID_BLOCKS) + torch.arange(tokens.shape[1]))
        tokens = torch.cat([self.tokens, tokens[..., None]], 2)
        return Pool(tokens, log_weights, self.log_probs + log_probs, ids, self.ids)

    def join(self, other: "Pool") -> "Pool":
        steps = max(self.tokens.shape[2], other.tokens.shape[2])
        tokens = [pad(pool.tokens, (0, steps - pool.tokens.shape[2]), value=NO_TOKEN) for pool in (self, other)]
        others = (torch.cat(pair, 1) for pair in zip(self[1:], other[1:], strict=True))
        return Pool(torch.cat(tokens, 1), *others)

    def thinned(self, size: int, uniforms: Tensor, log_floor: Tensor | None = None) -> "Pool":
        slots, log_weights = thin(self.log_weights, size, uniforms, log_floor)
        return self.take(slots)._replace(log_weights=log_weights)

    def draw(self, uniforms: Tensor) -> "Pool":
        """Draw one output from each pool, by weight."""
        return self.take(draw(self.log_weights.softmax(1).nan_to_num(0), uniforms)[:, None])

    def agreed_steps(self) -> Tensor:
        """Return the length of the prefix that all outputs of each pool share. Those tokens can no longer change."""
        first = self.take(self.log_weights.argmax(1, keepdim=True))
        return ((self.tokens == first.tokens) | ~self.filled[..., None]).all(1).cumprod(1).sum(1)

    def committed(self, steps: int, uniforms: Tensor) -> Tensor:
        """Draw one prefix of `steps` tokens by weight, and return log weights that give its outputs all the weight."""
        kept = self.only((self.tokens[..., :steps] == self.draw(uniforms).tokens[..., :steps]).all(2))
        return kept.log_weights + (self.log_total - kept.log_total).nan_to_num(0)[:, None]


# ---- lhts_hf.sampling.steering ----

"""A user's reward inside a sampler: which candidates are checked, and what their rewards add to their log weights.

A reward reads text, and this package knows only tokens, so the texts come from outside as `RewardedText`. A rejected
candidate gets the finite log weight `REJECTED` and not -inf. It then loses to every other candidate, and yet a prompt
that has nothing else left can still finish a reply. See docs/rewards.md.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


SPARE_CANDIDATES = 32  # A beam reads this many more tokens of each row, which can replace the rejected ones.
_LARGEST_FACTOR = -REJECTED / 10  # Finite rewards are clipped to this, so that none is taken for a rejection.


class RewardedText(Protocol):
    """The text of one reply, finished or not, with the reward that it got."""

    reward: float
    is_finished: bool

    def extended(self, token: int, is_last: bool) -> "RewardedText":
        """Return this text with one more token. Asking twice for one token does not call the reward twice."""


class CheckedCandidates(NamedTuple):
    """What the reward says of some candidates. Both tensors are (pools, candidates)."""

    log_factors: Tensor
    is_finished: Tensor


class Steering:
    """Follows the texts of a sampler's live outputs, and gives the rewards of their candidates as log factors.

    Args:
        roots: The empty reply of each prompt.
        max_new_tokens: The length at which a reply is finished, even if it has not ended.

    Attributes:
        has_acted: Whether any reward so far was other than 0, for each prompt.
        highest: The highest log factor of a finished text so far, for each prompt.
    """

    def __init__(self, roots: Sequence[RewardedText], max_new_tokens: int) -> None:
        self.has_acted = torch.zeros(len(roots), dtype=torch.bool)
        self.highest = torch.full((len(roots),), -math.inf, dtype=torch.float64)
        self._max_new_tokens = max_new_tokens
        self._by_key = {(pool, ROOT): text for pool, text in enumerate(roots)}
        self._by_slot: dict[tuple[int, int], RewardedText] = {}
        self._is_last = False
        self._scale: Tensor | float = 1.0

    def begin_step(self, live: Pool, scale: Tensor | float = 1.0) -> Tensor:
        """Move on to the texts of `live`, and return their log factors, (pools, slots).

        In this step, a log factor is a reward times `scale`, which is one number or (pools, 1).
        """
        if live.tokens.shape[2]:
            self._by_key = {key: self._by_key[parent].extended(token, False) for key, parent, token in live.links()}
        self._by_slot = dict(zip(map(tuple, live.filled.nonzero().tolist()), self._by_key.values(), strict=True))
        self._is_last = live.tokens.shape[2] + 1 >= self._max_new_tokens
        self._scale = scale
        return self._log_factors(live.filled, list(self._by_key.values()))

    def check(self, wanted: Tensor, parents: Tensor, tokens: Tensor) -> CheckedCandidates:
        """Call the reward on the `wanted` candidates, each of which is a live slot of `parents` and one of `tokens`.

        All three are (pools, candidates). The other candidates get a log factor of 0.
        """
        steps = zip(wanted.nonzero()[:, 0].tolist(), parents[wanted].tolist(), tokens[wanted].tolist(), strict=True)
        texts = [self._by_slot[pool, slot].extended(token, self._is_last) for pool, slot, token in steps]
        log_factors = self._log_factors(wanted, texts)
        endings = torch.tensor([text.is_finished for text in texts], dtype=torch.bool)
        is_finished = torch.zeros_like(wanted).masked_scatter(wanted, endings)
        self.has_acted |= (log_factors != 0).any(1)
        self.highest = torch.maximum(self.highest, log_factors.masked_fill(~is_finished, -math.inf).amax(1))
        return CheckedCandidates(log_factors, is_finished)

    def check_best(
        self, scores: Tensor, tokens: Tensor, inherited: Tensor, count: int, margin: Tensor | float
    ) -> CheckedCandidates:
        """Check the `count` best candidates that are within `margin` of the leader, and then those that replace them.

        `scores` and `tokens` are (pools, slots * width), and hold the same number of candidates for each slot. The
        scores do not include the reward. A candidate that is never checked keeps its `inherited` log factor, which is
        that of its parent. Nothing here is random, so particles can use the result as priorities without any bias.
        """
        parents = self._parents(tokens, inherited.shape[1])
        log_factors = inherited.gather(1, parents)
        is_checked = is_finished = torch.zeros_like(tokens, dtype=torch.bool)
        while (wanted := _are_best(scores + log_factors, count, margin) & ~is_checked).any():
            checked = self.check(wanted, parents, tokens)
            log_factors = torch.where(wanted, checked.log_factors, log_factors)
            is_finished = is_finished | checked.is_finished
            is_checked = is_checked | wanted
        return CheckedCandidates(log_factors, is_finished)

    def rerank(
        self,
        live: Pool,
        candidates: tuple[Tensor, Tensor, Tensor],
        count: int,
        scale: Tensor | float = 1.0,
        margin: Tensor | float = math.inf,
    ) -> tuple[Tensor, Pool]:
        """Put the reward into the ranks of a beam's candidates, in place of the reward of each one's parent.

        Args:
            live: The beam, whose log weights include its rewards.
            candidates: The ranks, tokens and log-probabilities of each slot's candidates, each (pools, slots * width).
            count: How many of the best candidates the beam goes on to look at.
            scale: What a reward is multiplied by.
            margin: How far behind the leader a candidate can be and still matter.

        Returns:
            The new ranks, and a pool with one slot that holds the best reply that would have ended here if it had not
            been rejected. The beam keeps that among its ended replies, in case the reward accepts no other.
        """
        ranks, tokens, log_probs = candidates
        size = live.filled.shape[1]
        parents = self._parents(tokens, size)
        inherited = self.begin_step(live, scale)
        scores = ranks - inherited.gather(1, parents)
        log_factors, is_finished = self.check_best(scores, tokens, inherited, count, margin)

        is_refused = _are_best(ranks, size, margin) & is_finished & (log_factors == REJECTED)
        log_weights = (REJECTED + live.log_probs.gather(1, parents) + log_probs).masked_fill(~is_refused, -math.inf)
        log_weights, best = log_weights.max(1, keepdim=True)
        refused = live.take(parents.gather(1, best))
        return scores + log_factors, refused.extend(tokens.gather(1, best), log_weights, log_probs.gather(1, best))

    @staticmethod
    def _parents(tokens: Tensor, slots: int) -> Tensor:
        return (torch.arange(tokens.shape[1]) // (tokens.shape[1] // slots)).expand_as(tokens)

    def _log_factors(self, places: Tensor, texts: Sequence[RewardedText]) -> Tensor:
        values = torch.tensor([text.reward for text in texts], dtype=torch.float64)
        rewards = values.new_zeros(places.shape).masked_scatter(places, values)
        log_factors = (self._scale * rewards).clamp(-_LARGEST_FACTOR, _LARGEST_FACTOR)
        return log_factors.masked_fill(rewards == -math.inf, REJECTED)


def _are_best(ranks: Tensor, count: int, margin: Tensor | float) -> Tensor:
    """Mark the `count` best ranks of each pool, with any that tie, if they are within `margin` of the best."""
    best = ranks.topk(min(count, ranks.shape[1])).values
    return (ranks >= best[:, -1:]) & (best[:, :1] - ranks <= margin) & (ranks > -math.inf)


# ---- lhts_hf.sampling.rules ----

"""Every sampler's method is given the same kind of rules, and keeps a state with the same three fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


NOT_FINITE = "The model's predictions are not finite. Check its weights, and avoid float16."
Process = Callable[[Pool, Tensor], Tensor]  # It is given the live pool and its rows' scores, and returns new scores.


def global_uniforms(pools: int, count: int) -> Tensor:
    return torch.rand(pools, count, dtype=torch.float64)


@dataclass
class Rules:
    """The rules say when a reply ends, which tokens it may have, and where its random numbers come from.

    Args:
        max_new_tokens: The length at which a reply is cut off.
        end_token_ids: The tokens that end a reply.
        process: Changes the next-token scores, as a logits processor does. A score of -inf forbids a token. The
            weights of particles undo any softer change.
        should_stop: Is given the extended pool and each slot's parent slot, and says which slots have ended.
        uniforms: Returns (pools, count) random numbers from 0 to 1. A method calls it once a step.
        length_costs: The cost mu of a token for each pool, which is 0 under the exact policy. None stands for the
            stepwise policy.
        streams: Whether someone reads the tokens as they become final, so that their delay must be bounded.
        penalize: Changes the model's log-probabilities before `process`. This does change the target of particles.
        steering: The user's reward, which particles, the search and beam search consult as they go.
    """

    max_new_tokens: int
    end_token_ids: Sequence[int]
    process: Process | None = None
    should_stop: Callable[[Pool, Tensor], Tensor] | None = None
    uniforms: Callable[[int, int], Tensor] = global_uniforms
    length_costs: Tensor | None = None
    streams: bool = False
    penalize: Process | None = None
    steering: Steering | None = None

    def penalized(self, live: Pool, log_probs: Tensor) -> Tensor:
        return log_probs if self.penalize is None else self.penalize(live, log_probs)

    def scores(self, live: Pool, log_probs: Tensor) -> Tensor:
        """Return the running rows' log-probabilities after the penalties and the processors."""
        log_probs = self.penalized(live, log_probs)
        return log_probs if self.process is None else self.process(live, log_probs)

    def ends(self, children: Pool, parents: Tensor) -> Tensor:
        """Say which of the slots that have just been extended end there, (pools, slots)."""
        ends = is_end(children.tokens[..., -1], self.end_token_ids) | (children.tokens.shape[2] >= self.max_new_tokens)
        if self.should_stop is not None:
            ends |= self.should_stop(children, parents)
        return ends & children.filled


class PoolState(Protocol):
    """The state of a sampler's method. The model runs one row for each filled slot of `live`, in order."""

    @property
    def live(self) -> Pool: ...

    @property
    def ended(self) -> Pool: ...

    @property
    def rows_run(self) -> Tensor:
        """The number of next-token predictions that each prompt has cost so far, (pools,)."""


def extension_of(before: Pool, parents: Tensor, live: Pool) -> Extension:
    """Return the rows that go on, where slot i of each pool of `live` has grown from slot `parents[i]` of `before`."""
    return Extension(before.rows.gather(1, parents)[live.filled], live.tokens[..., -1][live.filled])


# ---- lhts_hf.backends.torch.caches ----

"""A KV cache for a padded batch, in which a row can end, branch or grow while the others stay in place."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

_SPARE_COLUMNS = 32


class GrowingLayer(DynamicLayer):
    """Holds a layer's keys and values in buffers with room to grow. `DynamicLayer` copies them all at every token."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        super().__init__()
        vars(self).update(vars(filled))
        self._buffers = [self.keys, self.values]

    def _resize(self, rows: int, columns: int) -> None:
        """Keep what fits in the new size. New rows and columns are left unwritten."""
        held_rows, _, held_columns, _ = self._buffers[0].shape
        if not (rows <= held_rows <= 4 * rows and columns <= held_columns):
            room = columns + max(_SPARE_COLUMNS, columns // 16)
            kept = [self.keys[:rows, :, :columns], self.values[:rows, :, :columns]]
            self._buffers = [part.new_empty(rows, part.shape[1], room, part.shape[3]) for part in kept]
            for buffer, part in zip(self._buffers, kept, strict=True):
                buffer[: len(part), :, : part.shape[2]] = part
        self.keys, self.values = (buffer[:rows, :, :columns] for buffer in self._buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        known = self.keys.shape[2]
        self._resize(len(self.keys), known + key_states.shape[2])
        self.keys[:, :, known:] = key_states
        self.values[:, :, known:] = value_states
        return self.keys, self.values

    def move_rows(self, sources: Tensor, targets: Tensor, rows: int) -> None:
        """Copy the rows `sources` over the rows `targets`, and keep the first `rows` rows."""
        keys = self.keys.index_select(0, sources.to(self.keys.device))
        values = self.values.index_select(0, sources.to(self.keys.device))
        self._resize(rows, self.keys.shape[2])
        self.keys.index_copy_(0, targets.to(keys.device), keys)
        self.values.index_copy_(0, targets.to(keys.device), values)


def is_plain(cache: Cache) -> bool:
    """Return whether every layer holds all tokens' keys and values, with no sliding window or recurrent state."""
    layers = getattr(cache, "layers", [])
    return bool(layers) and all(
        type(layer) in (DynamicLayer, GrowingLayer) and layer.get_seq_length() for layer in layers
    )


def growing_layers(cache: Cache) -> list[GrowingLayer]:
    """Turn the layers of a plain cache into `GrowingLayer`s, and return them."""
    layers = [layer if isinstance(layer, GrowingLayer) else GrowingLayer(layer) for layer in cache.layers]  # type: ignore[arg-type]
    cache.layers[:] = layers
    return layers


def place_children(parents: Tensor) -> Tensor:
    """Choose a batch row for each child, given its parent's row, so that few children have to be copied.

    The rows are 0 to len(parents) - 1. A parent's first child keeps its row if that is among them.
    """
    count = len(parents)
    order = torch.arange(count)
    first_child = torch.full((max(count, int(parents.max()) + 1),), count).scatter_reduce(0, parents, order, "amin")
    stays = (first_child[parents] == order) & (parents < count)
    return parents.masked_scatter(~stays, order[first_child[:count] == count])


# ---- lhts_hf.backends.torch.rows ----

"""Decode a token at a time as a padded batch, whose rows can end and branch. This works for every model family.

Bookkeeping stays on the CPU, so that a step never waits for the device.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache


WORTH_SHARING = 16  # Saving fewer tokens than this for each prompt is not worth the bookkeeping.


def distinct_prompts(prompts: Prompts) -> tuple[Prompts, Tensor]:
    """Return the distinct prompts, and each row's index among them. A prompt at two temperatures counts as two."""
    temperature_bits = prompts.temperatures.float().contiguous().view(torch.int32)[:, None]
    distinct, which = torch.cat([prompts.input_ids, prompts.attention_mask, temperature_bits], 1).unique(
        dim=0, return_inverse=True
    )
    first = which.new_empty(len(distinct)).scatter_(0, which, torch.arange(len(which), device=which.device))
    return prompts.take(first), which


def encode_opening(policy: Policy, prompts: Prompts) -> Cache | None:
    """Run the prefix that all prompts share once, and return a KV cache with a copy of it for each prompt.

    The prefix may be a system prompt or worked examples. Each row keeps at least one token that is not cached. The
    result is None if sharing would save too little, or if the cache is not a plain one.
    """
    input_ids, mask, temperatures = prompts
    settings, owners = temperatures.unique(return_inverse=True)
    pads = (mask == 0).sum(1, keepdim=True)
    columns = torch.arange(mask.shape[1] - int(pads.max()) - 1, device=mask.device)
    openings = input_ids.gather(1, pads + columns)
    shared = int((openings == openings[0]).all(0).cumprod(0).sum())
    if shared < WORTH_SHARING or len(settings) == len(mask) or (mask.diff(dim=1) < 0).any():
        return None
    opening = torch.stack([openings[0, :shared], columns[:shared]])[:, None].expand(2, len(settings), shared)
    ids, positions = policy.place(opening)
    cache = policy.body(ids, positions, policy.place(settings), use_cache=True).get("cache")
    if not is_plain(cache):
        return None
    places = (columns[:shared] - pads).clamp(min=0)  # each row's copy begins after its padding
    for layer in cache.layers:
        index = (owners[:, None].to(layer.keys.device), slice(None), places.to(layer.keys.device))
        layer.keys = layer.keys[index].transpose(1, 2)
        layer.values = layer.values[index].transpose(1, 2)
    return cache


class BatchDecoder:
    """Runs each sequence as a row of a batch. Equal prompts are run once, and so is a prefix that all prompts share.

    `hidden`, (rows, width), is the last hidden state of each row, from which its next token is predicted.
    """

    def __init__(self, policy: Policy, prompts: Prompts) -> None:
        self.policy = policy
        self.batch, self.places = distinct_prompts(prompts)  # `places` says where in `batch` each row is
        self.use_cache = traits_of(policy.network).caches
        self.cache = encode_opening(policy, self.batch) if self.use_cache else None
        known = 0 if self.cache is None else self.cache.get_seq_length()
        self._feed(self.batch.input_ids.shape[1] - known, is_first=True)

    def _feed(self, count: int, is_first: bool = False) -> None:
        """Run the last `count` columns. The network prepares its own inputs, as it does for `generate`."""
        inputs: dict[str, Any] = {
            "input_ids": self.batch.input_ids,
            "attention_mask": mask_if_padded(self.batch.attention_mask),
            "use_cache": self.use_cache,
        }
        if self.use_cache:
            step = {"next_sequence_length": count, "cache": self.cache, "is_first_iteration": is_first}
            inputs = self.policy.network.prepare_inputs_for_generation(**inputs, **step)
        inputs.pop("logits_to_keep", None)
        inputs["position_ids"] = positions_of(self.batch.attention_mask)[:, -inputs["input_ids"].shape[1] :]
        inputs["temperatures"] = self.batch.temperatures
        output = self.policy.body(**{name: self.policy.place(value) for name, value in inputs.items()})
        self.cache = output.get("cache") if self.use_cache else None
        hidden = output["last_hidden_state"][:, -1]
        self.hidden = hidden[to_device(self.places, hidden.device)]

    def _rearrange(self, sources: Tensor) -> None:
        """Make row i of the batch a copy of its row `sources[i]`."""
        moved = (sources != torch.arange(len(sources))).nonzero()[:, 0]
        changes = len(moved) > 0 or len(sources) != len(self.batch.input_ids)
        if self.cache is not None and is_plain(self.cache):
            layers = growing_layers(self.cache)
            move = self.policy.place(torch.stack([sources[moved], moved]))
            for layer in layers if changes else ():
                layer.move_rows(move[0], move[1], len(sources))
        elif self.cache is not None and changes:
            self.cache.reorder_cache(self.policy.place(sources))  # type: ignore[arg-type]
        self.batch = self.batch.take(sources)

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the rows by new ones: each is the row `parents[i]`, followed by `tokens[i]`."""
        sources = self.places[parents]
        self.places = place_children(sources)
        order = self.places.argsort()
        self._rearrange(sources[order])
        input_ids = torch.cat([self.batch.input_ids, tokens[order, None]], 1)
        self.batch = Prompts(input_ids, pad(self.batch.attention_mask, (0, 1), value=1), self.batch.temperatures)
        self._feed(input_ids.shape[1] if self.cache is None else 1)


class UnpaddedDecoder:
    """Runs a `BatchDecoder` for each length of prompt, for a network whose predictions change with padding."""

    def __init__(self, policy: Policy, prompts: Prompts) -> None:
        self.groups = prompts.attention_mask.sum(1)  # each row's decoder, named by the length of its prompt
        self.decoders = {}
        for length in self.groups.unique().tolist():
            input_ids, mask, temperatures = prompts.take(self.groups == length)
            input_ids = input_ids[mask == 1].view(-1, length)
            self.decoders[length] = BatchDecoder(policy, Prompts(input_ids, torch.ones_like(input_ids), temperatures))
        self._gather()

    def _gather(self) -> None:
        hidden = torch.cat([decoder.hidden for decoder in self.decoders.values()])
        self.hidden = hidden[to_device(self.groups.argsort(stable=True).argsort(), hidden.device)]

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        before = self.groups
        self.groups = before[parents]
        self.decoders = {length: self.decoders[length] for length in self.groups.unique().tolist()}
        for length, decoder in self.decoders.items():
            own = self.groups == length
            places = (before == length).cumsum(0) - 1
            decoder.advance(places[parents[own]], tokens[own])
        self._gather()


# ---- lhts_hf.backends.torch.trees ----

"""Hold sequences as paths through one tree of tokens, so that a common prefix is run once and cached once.

That covers a system prompt or worked examples, a prompt with several replies, particles, and a chat's earlier turns.

The network is given every token as a batch row of length 1, with its position, and hands its queries, keys and values
to an `AttentionPlan`. So the linear layers see no padding, and each token has its own temperature.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface


_ROOT = -1
# To bound its memory, a pass of the network takes at most this many tokens, or else one stretch.
_CPU_PASS = 512
_GPU_PASS = 8192


class Branch(NamedTuple):
    """A sequence in a `TokenTree`. Sequences at different temperatures share nothing."""

    slots: np.ndarray
    temperature: float

    @classmethod
    def empty(cls, temperature: float) -> "Branch":
        return cls(np.zeros(0, dtype=np.int64), temperature)


class TokenTree:
    """Gives each distinct prefix a slot in the KV cache, and lists the tokens that have not been run."""

    def __init__(self) -> None:
        self._pending: list[Stretch] = []  # Each comes after those that hold its ancestors.
        self._pending_slots: set[int] = set()
        self._slots: dict[tuple[int, int, float], int] = {}  # by the parent's slot, the token and the temperature
        self._keys: dict[int, tuple[int, int, float]] = {}
        self._free: list[int] = []  # highest first
        self._last_used = np.zeros(0, dtype=np.int64)  # the round in which each slot was on a path, or -1 if it is free
        self._depths = np.zeros(0, dtype=np.int64)  # each slot's position in its sequence
        self._round = 0

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def size(self) -> int:
        """Return one more than the highest slot that was ever given out."""
        return len(self._keys) + len(self._free)

    def extend(self, path: Branch, tokens: Sequence[int]) -> Branch:
        """Return `path` followed by `tokens`. The last token is run even if it is cached, to predict the next."""
        slot = int(path.slots[-1]) if len(path.slots) else _ROOT
        own = []
        held = len(self)
        for token in tokens:
            key = (slot, token, path.temperature)
            if key not in self._slots:
                self._slots[key] = self._free.pop() if self._free else self.size
                self._keys[self._slots[key]] = key
            slot = self._slots[key]
            own.append(slot)
        slots = np.concatenate([path.slots, np.array(own, dtype=np.int64)])
        if own and slot not in self._pending_slots:
            count = max(1, len(self) - held)
            self._pending.append(Stretch(tokens[-count:], slots, path.temperature))
            self._pending_slots.update(own[-count:])
        return Branch(slots, path.temperature)

    def take_pending(self) -> list[Stretch]:
        """Return the tokens that are still to be run, which from now on count as cached."""
        pending = self._pending
        self._pending = []
        self._pending_slots = set()
        return pending

    def keep(self, paths: Sequence[Branch], spare: int) -> None:
        """Free all slots but those of `paths` and `spare` others. Recent slots are preferred, and then early ones."""
        self._round += 1
        added = np.zeros(self.size - len(self._last_used), dtype=np.int64)
        self._last_used = np.concatenate([self._last_used, added])
        self._depths = np.concatenate([self._depths, added])
        for path in paths:
            self._last_used[path.slots] = self._round
        for tokens, slots, _ in self._pending:
            self._depths[slots[-len(tokens) :]] = range(len(slots) - len(tokens), len(slots))
        idle = np.flatnonzero((self._last_used >= 0) & (self._last_used < self._round))
        if len(idle) > spare:
            dropped = idle[np.lexsort((self._depths[idle], -self._last_used[idle]))[spare:]]
            self._last_used[dropped] = -1
            for slot in dropped.tolist():
                del self._slots[self._keys.pop(slot)]
            self._free = sorted([*self._free, *dropped.tolist()], reverse=True)


@cache
def _register() -> None:
    """Let a call replace transformers' "sdpa" attention by the keyword `lhts_attend`. Other calls are unchanged.

    `torch.compile` takes the rest of the network, and leaves that attention out. Its calls follow the shape of the
    tree, which would otherwise be compiled anew whenever that changed.
    """
    stock = AttentionInterface()["sdpa"]
    uncompiled = torch.compiler.disable(operator.call)

    def attention(*args: Any, lhts_attend: Callable[..., Tensor] | None = None, **kwargs: Any) -> Any:
        if lhts_attend is None:
            return stock(*args, **kwargs)
        layer, query, key, value = args[:4]
        return uncompiled(lhts_attend, layer, query, key, value, kwargs.get("scaling")), None

    AttentionInterface.register("sdpa", attention)


class SlotCache:
    """A KV cache for a tree of tokens. Each layer's keys and values are (slots, key heads, width)."""

    def __init__(self) -> None:
        self.capacity = 0
        self._layers: dict[nn.Module, list[Tensor]] = {}

    def reserve(self, slots: int) -> None:
        """Make room for this many slots, and for some more, so that the tensors seldom grow."""
        if slots > self.capacity:
            self.capacity = padded_width(slots + max(64, slots // 16))

    def update(self, layer: nn.Module, slots: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Write a layer's new keys and values into `slots`, and return those of all its slots."""
        stored = self._layers.get(layer) or self._layers.setdefault(layer, [keys[:0], values[:0]])
        for index, new in enumerate((keys, values)):
            if len(held := stored[index]) < self.capacity:
                stored[index] = new.new_zeros(self.capacity, *new.shape[1:])
                stored[index][: len(held)] = held
            stored[index].index_copy_(0, slots.to(new.device), new)
        return stored


def run_tokens(policy: Policy, stretches: Sequence[Stretch], kv_cache: SlotCache | None = None) -> Tensor:
    """Return the last hidden state after each token of `stretches`, (tokens, width). Gradients flow as usual.

    Args:
        policy: The model to run.
        stretches: The tokens. Their ancestors are among them, or in `kv_cache`.
        kv_cache: This keeps keys and values between calls. Without it, token i must have the slot i.
    """
    _register()
    plan = AttentionPlan(stretches, policy.device, None if kv_cache is None else kv_cache.capacity)
    lengths = [len(stretch.tokens) for stretch in stretches]
    table = np.empty((3, sum(lengths)), dtype=np.int64)
    table[0] = [token for stretch in stretches for token in stretch.tokens]
    table[1] = np.arange(table.shape[1]) + np.repeat([len(s.slots) for s in stretches] - np.cumsum(lengths), lengths)
    table[2] = np.concatenate([stretch.slots[-len(stretch.tokens) :] for stretch in stretches])
    ids, positions, slots = policy.place(torch.from_numpy(table))
    temperatures = np.array([stretch.temperature for stretch in stretches], dtype=np.float32).repeat(lengths)
    layers = set()
    lowered = autocast_dtype(policy.device)

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        layers.add(layer)
        # Under autocast, attention would otherwise cast every copy that it takes of the keys.
        query, keys, values = (part[:, :, 0].to(lowered or part.dtype) for part in (query, key, value))
        if kv_cache is not None:
            keys, values = kv_cache.update(layer, slots, keys, values)
        return plan(query, keys, values, scale)[:, None].contiguous()  # Some families take a view of this.

    own = policy.place(torch.from_numpy(temperatures))
    # Given a ready mask, transformers builds none, and does not wait for the device to look for packed sequences.
    mask = ids.new_ones((len(ids), 1, 1, 1), dtype=torch.bool)
    output = policy.body(
        ids[:, None], positions[:, None], own, attention_mask=mask, use_cache=False, lhts_attend=attend
    )
    if not layers:
        raise ValueError('Another library has replaced the "sdpa" attention. Load with `attn_implementation="eager"`.')
    return output["last_hidden_state"][:, 0]


def tree_hidden_states(
    policy: Policy, sequences: Sequence[Sequence[int]], temperatures: Sequence[float]
) -> tuple[Tensor, list[Tensor]]:
    """Run every distinct prefix of `sequences` once, in one pass through which gradients flow.

    Returns:
        The last hidden state after each distinct prefix, (prefixes, width), and for each sequence the row of that table
        after each of its tokens.
    """
    tree = TokenTree()
    paths = [tree.extend(Branch.empty(value), tokens) for tokens, value in zip(sequences, temperatures, strict=True)]
    return run_tokens(policy, tree.take_pending()), [torch.from_numpy(path.slots) for path in paths]


def _passes(stretches: list[Stretch], size: int) -> Iterator[list[Stretch]]:
    """Split `stretches`, in order, into passes of at most `size` tokens. A longer stretch has a pass of its own."""
    begin = tokens = 0
    for end, stretch in enumerate(stretches):
        if tokens and tokens + len(stretch.tokens) > size:
            yield stretches[begin:end]
            begin, tokens = end, 0
        tokens += len(stretch.tokens)
    yield stretches[begin:]


class TreeDecoder:
    """Runs sequences that join, branch and end. Forking copies no keys, and memory grows with the distinct tokens.

    Args:
        spare_tokens: How many tokens of ended sequences stay cached, for later prompts that begin with them.
    """

    def __init__(self, spare_tokens: int = 0) -> None:
        self.spare_tokens = spare_tokens
        self.tree = TokenTree()
        self.paths: list[Branch] = []
        self._cache = SlotCache()

    def advance(
        self, policy: Policy, parents: Tensor, tokens: Tensor, prompts: Sequence[tuple[list[int], float]] = ()
    ) -> Tensor:
        """Replace the sequences by `parents`, each followed by its token, and then by `prompts` at their temperatures.

        Returns:
            The last hidden state of each new sequence, (sequences, width).
        """
        children: dict[tuple[int, int], Branch] = {}
        paths = []
        for parent, token in zip(parents.tolist(), tokens.tolist(), strict=True):
            key = (self.paths[parent].slots[-1], token)
            if key not in children:
                children[key] = self.tree.extend(self.paths[parent], [token])
            paths.append(children[key])
        started = [self.tree.extend(Branch.empty(temperature), prompt) for prompt, temperature in prompts]
        self.paths = paths + started
        self.tree.keep([*children.values(), *started], self.spare_tokens)
        self._cache.reserve(self.tree.size)
        return self._run_pending(policy)

    def _run_pending(self, policy: Policy) -> Tensor:
        ends = [int(path.slots[-1]) for path in self.paths]
        is_end = set(ends)
        rows: dict[int, int] = {}  # For each slot that ends a sequence, this is its row among the kept hidden states.
        parts = []
        for stretches in _passes(self.tree.take_pending(), _CPU_PASS if policy.device.type == "cpu" else _GPU_PASS):
            hidden = run_tokens(policy, stretches, self._cache)
            slots = [slot for tokens, own, _ in stretches for slot in own[-len(tokens) :].tolist()]
            kept = [place for place, slot in enumerate(slots) if slot in is_end]
            rows |= {slots[place]: len(rows) + index for index, place in enumerate(kept)}
            if len(kept) < len(slots):  # This copies, since a view would keep all of `hidden`.
                hidden = hidden[to_device(torch.tensor(kept), hidden.device)]
            parts.append(hidden)
        return take_rows(torch.cat(parts), torch.tensor([rows[slot] for slot in ends]))


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]` for indices on the CPU. The result is a view if the rows are consecutive."""
    first = (places := rows.tolist())[0]
    if places == [*range(first, first + len(places))]:
        return table[first : first + len(places)]
    return table[to_device(rows, table.device)]


# ---- lhts_hf.backends.torch.probes ----

"""Try a network on a few tokens, to learn which ways of running it are right. docs/models.md has the results."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor


# These pass the short trials below, and then differ from their stock models in scripts/studies/model_families.py.
_KNOWN_TO_DIFFER = ("moss_transcribe_diarize", "prophetnet")
# These need no trial, which saves time at loading. The tests compare each with its stock model.
WELL_KNOWN = ("gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo2", "phi", "qwen2", "qwen3", "qwen3_moe")


@contextmanager
def probing(network: Network) -> Iterator[Policy]:
    """Yield the stock network as a policy, with dropout, gradients and autocast off."""
    policy = Policy(network)
    with evaluation_mode(network), torch.autocast(policy.device.type, enabled=False):
        yield policy


def probe_ids(network: Network, rows: int, length: int) -> Tensor:
    """Return random ids from the middle of the vocabulary, on the CPU. Special tokens usually lie at its ends."""
    size = network.get_input_embeddings().weight.shape[0]
    return torch.randint(size // 4, size - size // 4, (rows, length), generator=torch.Generator().manual_seed(0))


def _agree(found: Tensor, expected: Tensor, network: Network) -> bool:
    """Return whether two results differ by no more than rounding can explain."""
    if found.shape != expected.shape:
        return False
    expected = expected.float()
    errors = found.to(expected) - expected
    if torch.finfo(network.dtype).bits < 32 or getattr(network, "is_quantized", False):
        # Rounding can send a token to another expert, so the typical token counts, and not the worst.
        return not (errors.norm(dim=-1) / expected.norm(dim=-1)).median() > 0.1
    return not errors.norm() > (3e-4 if expected.is_cpu else 1e-2) * expected.norm()  # a GPU may multiply in TF32


def _has_weights(network: Network) -> bool:
    return is_offloaded(network) or not any(weight.is_meta for weight in network.parameters())


def _name(network: Network) -> str:
    return f"{type(network).__name__} ({network.config.model_type})"


def check_wrapped(q: Policy) -> None:
    """Refuse a network unless an untrained q gives its logits at T = 1, takes the prefix, and reads left to right."""
    network = q.network
    if not _has_weights(network):
        return
    refusal = f"{_name(network)} cannot be given a long horizon temperature"
    if network.config.model_type in _KNOWN_TO_DIFFER:
        raise ValueError(f"{refusal}: its results would differ from the stock model's.")
    ids = q.place(probe_ids(network, 1, 4)).repeat(3, 1)
    if q.start_token_id is not None:
        ids[:, 0] = q.start_token_id
    ids[1, -1] = (ids[1, -1] + 1) % network.get_input_embeddings().weight.shape[0]
    positions = torch.arange(4, device=ids.device).expand_as(ids)
    prefix = TemperaturePrefix(network.get_input_embeddings().weight.shape[1])
    entered: list[Tensor] = []
    prefix.register_forward_hook(lambda layer, inputs, output: entered.append(output))
    trial = Policy(network, prefix, None, q.myopic_skip, q.start_token_id)
    try:
        with probing(network):
            expected = network(input_ids=ids, use_cache=False, return_dict=True).logits
            found = trial.predict(ids, positions, torch.ones(3, device=ids.device), 0, use_cache=False)["logits"]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each family has its own way of asking for more than token ids
        raise ValueError(f"{refusal}: it does not run on token ids alone ({error!r}).") from error
    if expected.shape[:-1] != ids.shape or not _agree(found, expected, network):
        raise ValueError(f"{refusal}: at T = 1 it would not give its own logits.")
    if len(entered) != 1:
        raise ValueError(f"{refusal}: its tokens do not pass once through its embedding layer, where the prefix is.")
    if not _agree(expected[1, :-1], expected[0, :-1], network):
        raise ValueError(f"{refusal}: its predictions depend on later tokens. A BERT needs `is_decoder=True`.")


def check_separable(network: Network) -> None:
    """Refuse a model whose own predictions differ from those of its body followed by `OutputHead`."""
    layer = network.get_output_embeddings()
    if type(layer) is torch.nn.Linear and body_of(network) is not network:
        with probing(network) as policy:
            ids = policy.place(probe_ids(network, 1, 3))
            expected = network(input_ids=ids, use_cache=False, return_dict=True).logits.float()
            if expected.isnan().any():
                raise FloatingPointError(NOT_FINITE)
            hidden = body_of(network)(input_ids=ids, use_cache=False)[0]
            if hidden.shape[-1] == layer.in_features and expected.shape[-1] == layer.out_features:
                error = (OutputHead.of(network)(hidden).to(expected.device) - expected).abs().max()
                if error <= (1e-4 + 4 * torch.finfo(layer.weight.dtype).eps) * expected.abs().max():
                    return
    raise ValueError(
        f"The logits of this {_name(network)} are not a plain linear layer on its last hidden state. "
        "It can generate, but training, particles and evaluation do not support it."
    )


def _decodes_rightly(policy: Policy, ids: Tensor, alone: Tensor, lengths: list[int]) -> bool:
    """Return whether a batch gives the hidden states `alone`, which each row of `ids` has when it is run by itself.

    The rows start as prompts of the given `lengths`, and then fork and change places.
    """
    prompts = pad_left([row[:length].tolist() for row, length in zip(ids, lengths, strict=True)], None)
    decoder = BatchDecoder(policy, prompts.at(torch.ones(len(ids))))
    rows = torch.arange(len(ids))
    ends = torch.tensor(lengths) - 1
    found = []
    expected = []
    for parents in ([1, 0, 1], [2, 1]):
        rows = rows[parents]
        ends = ends[parents] + 1
        decoder.advance(torch.tensor(parents), ids[rows, ends])
        found.append(decoder.hidden)
        expected.append(alone[rows, ends])
    if decoder.use_cache and decoder.cache is None:  # The cache has another name, such as RWKV's `state`.
        return False
    return _agree(torch.cat(found), torch.cat(expected), policy.network)


def _grows_trees_rightly(policy: Policy, ids: Tensor, alone: Tensor) -> bool:
    """Return whether a tree gives the hidden states `alone`, for two prompts that then change places."""
    decoder = TreeDecoder()
    nothing = torch.zeros(0, dtype=torch.long)
    prompted = decoder.advance(policy, nothing, nothing, [(ids[0, :9].tolist(), 1.0), (ids[1, :4].tolist(), 1.0)])
    extended = decoder.advance(policy, torch.tensor([1, 0]), ids[[1, 0], [4, 9]])
    return _agree(torch.cat([prompted, extended]), alone[[0, 1, 1, 0], [8, 3, 4, 9]], policy.network)


def _find_traits(network: Network) -> Traits:
    def passes(traits: Traits, trial: Callable[[], bool]) -> bool:
        set_traits(network, traits)
        with suppress(Exception):  # a cache that cannot branch fails in many ways
            return trial()
        return False

    ids = probe_ids(network, 2, 11)
    with probing(network) as policy:

        def decodes(lengths: list[int]) -> bool:
            return _decodes_rightly(policy, ids, alone, lengths)

        alone = torch.empty(0)
        with suppress(Exception):  # If the body cannot run by itself, every trial below fails.
            alone = policy.hidden_states(policy.place(ids), policy.place(torch.ones_like(ids)), torch.ones(2))
        trees = has_plain_attention(network) and passes(Traits(), lambda: _grows_trees_rightly(policy, ids, alone))
        if passes(Traits(), lambda: decodes([9, 2])):
            return Traits(trees=trees)
        if passes(Traits(), lambda: decodes([6, 6])):
            return Traits(pads=False, trees=trees)
        return Traits(pads=passes(Traits(caches=False), lambda: decodes([9, 2])), caches=False, trees=trees)


def examine(network: Network) -> None:
    """Find out, once, whether the network takes left padding, a cache and trees. Decoding does without what fails."""
    if network.config.model_type in WELL_KNOWN and not network.is_remote_code():
        vars(network).setdefault("lhts_traits", tuple(Traits(trees=True)))
    if "lhts_traits" in vars(network) or not _has_weights(network):
        return
    set_traits(network, _find_traits(network))
    if not traits_of(network).caches:
        warnings.warn(
            f"The cache of {_name(network)} cannot be used, so each new token reruns its whole row, which is slow.",
            stacklevel=2,
        )


def check_inputs(network: Network, attention_mask: Tensor, has_cache: bool) -> None:
    """Refuse a call of `forward` or of plain `generate` that this network would get wrong."""
    traits = traits_of(network)
    if not traits.pads and (attention_mask.diff(dim=1) > 0).any():
        raise ValueError(
            f"{_name(network)} predicts differently after padding. Give prompts of one length in each call, "
            "or use `num_particles`, which needs no padding."
        )
    if has_cache and not traits.caches:
        raise ValueError(f"The cache of {_name(network)} cannot be used. Remove `cache`.")


# ---- lhts_hf.model.frozen_updates ----

"""Plain LoRA updates that stay beside a network's weights, as a user's own adapter does.

Adding an update into half-precision weights would round part of it away, and quantized or offloaded weights cannot be
added to at all. So an update is a forward hook on its layer. It is part of p, and is never trained.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class FrozenUpdate(NamedTuple):
    """Adds `up @ down` to a linear layer's weight. Both are float32, with every scale multiplied in."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)

    def plus(self, other: "FrozenUpdate | None") -> "FrozenUpdate":
        if other is None:
            return self
        return FrozenUpdate(torch.cat([self.down, other.down]), torch.cat([self.up, other.up], 1))

    def to(self, device: torch.device | str) -> "FrozenUpdate":
        return FrozenUpdate(self.down.to(device), self.up.to(device))


Updates = dict[str, FrozenUpdate]  # by the layer's name in the stock model


class UpdateHook:
    """A forward hook that adds an update's output to its layer's, as peft does."""

    def __init__(self, update: FrozenUpdate) -> None:
        self.update = update

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self.update.down.device != output.device:
            self.update = self.update.to(output.device)
        down, up = self.update
        return (output + nn.functional.linear(nn.functional.linear(inputs[0].to(down), down), up)).to(output.dtype)


def _hooks(layer: nn.Module) -> Iterator[tuple[int, UpdateHook]]:
    return ((key, hook) for key, hook in list(layer._forward_hooks.items()) if isinstance(hook, UpdateHook))


def attach_updates(network: nn.Module, updates: Updates) -> None:
    for name, update in updates.items():
        network.get_submodule(name).register_forward_hook(UpdateHook(update))


def frozen_updates(network: nn.Module) -> Updates:
    """Return the updates that are attached to the network's layers, on the CPU."""
    modules = network.named_modules()
    return {
        name.replace(".base_layer", ""): hook.update.to("cpu") for name, layer in modules for _, hook in _hooks(layer)
    }


def detach_updates(network: nn.Module) -> None:
    for layer in network.modules():
        for key, _ in _hooks(layer):
            del layer._forward_hooks[key]


def updated_weight(layer: nn.Module) -> Tensor:
    """Return a linear layer's weight with any attached update, in the layer's own layout."""
    weight = layer.get_parameter("weight")
    for _, hook in _hooks(layer):
        down, up = hook.update.to(weight.device)
        return weight + ((up @ down).T if isinstance(layer, Conv1D) else up @ down)
    return weight


def can_be_added_to(layer: nn.Module) -> bool:
    """Return whether the layer's weights are plain tensors in memory, and not quantized, sharded or offloaded."""
    return all(type(weight) is nn.Parameter and not weight.is_meta for weight in layer.parameters())


def round_without_bias(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, at random, so that its expectation is unchanged.

    Rounding to the nearest would undo every change that is under half a step, in a weight that was exact in `dtype`.
    """
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    draws = torch.rand(values.shape, generator=generator).to(values.device)
    return torch.where(draws < error / (other.to(values.dtype) - nearest), other, nearest)


@torch.no_grad()
def absorb_updates(network: nn.Module) -> None:
    """Add the attached updates into the weights."""
    layers = [layer for layer in network.modules() if any(_hooks(layer))]
    if not all(map(can_be_added_to, layers)):
        raise ValueError(
            "A peft adapter cannot be merged into quantized or offloaded weights. Give the folder of one adapter, or "
            "load the model in bf16 or float32."
        )
    generator = torch.Generator().manual_seed(0)
    for layer in layers:
        weight = layer.get_parameter("weight")
        weight.copy_(round_without_bias(updated_weight(layer), weight.dtype, generator))
    detach_updates(network)


# ---- lhts_hf.model.user_adapter ----

"""A user's own peft adapter as part of p: reading it, putting it on its base model, and saving a copy of it."""

import copy
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME, AuxiliaryTrainingWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file, find_adapter_config_file


BASE_ADAPTER_FOLDER = "base_adapter"
UPDATES_FILE = "frozen_updates.safetensors"  # It is in that folder if the checkpoint holds the weights of p.
_PREFIX = "base_model.model."  # Every name in peft's file begins with this.


@dataclass
class UserAdapter:
    """The contents of a peft adapter's folder. `name` and `revision` say where it was read from, if anywhere."""

    settings: dict[str, Any]
    weights: dict[str, Tensor] = field(repr=False)
    name: str | None = None
    revision: str | None = None
    tokenizer: PreTrainedTokenizerBase | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is never changed

    @property
    def record(self) -> dict[str, Any]:
        """Return the adapter's entry for `config.base_adapter`, which names no local folder."""
        return {"name": None if os.path.isabs(self.name or "") else self.name, "revision": self.revision}

    def embedding_rows(self, network: Network) -> int:
        """Return the vocabulary size that this adapter's embeddings need, or 0 if it holds none."""
        layer = next(name for name, module in network.named_modules() if module is network.get_input_embeddings())
        own = {key: value for key, value in self.weights.items() if key.removeprefix(_PREFIX).startswith(f"{layer}.")}
        sizes = [len(value) for key, value in own.items() if key.endswith(".weight")]
        sizes += [value.shape[1] for key, value in own.items() if key.endswith(".lora_embedding_A")]
        if own and not sizes:  # only some tokens were trained
            tokens = self.settings.get("trainable_token_indices") or self.settings.get("token_indices") or [0]
            highest = max(map(max, tokens.values())) if isinstance(tokens, dict) else max(tokens)
            sizes = [highest + 1, len(network.get_input_embeddings().weight)]
        return max(sizes, default=0)

    def changes_weights(self, network: Network) -> bool:
        """Return whether putting it on `network` did more than attach updates, as DoRA or added tokens do."""
        start = self.settings.get("init_lora_weights", True)  # PiSSA and its kind take a part out of the weights
        is_plain = start in (True, False, "gaussian", "orthogonal", "eva")
        return not is_plain or len(self.weights) != 2 * len(frozen_updates(network))

    def save(self, folder: Path, base: str | None) -> None:
        """Write a folder that peft loads. `base` is named in it unless it is a folder of this machine."""
        folder.mkdir(exist_ok=True)
        named = {"base_model_name_or_path": None if os.path.isabs(base or "") else base}
        text = json.dumps(without_paths(self.settings) | named, indent=2)
        (folder / ADAPTER_CONFIG_NAME).write_text(text, encoding="utf-8")
        save_file(self.weights, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
        if self.tokenizer is not None:
            save_portable_tokenizer(self.tokenizer, folder)


def save_portable_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> tuple[str, ...]:
    """Save a tokenizer without the paths that its settings may hold, and return the files' paths."""
    written = tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    text = json.dumps(without_paths(json.loads(path.read_bytes())), indent=2, ensure_ascii=False)
    path.write_text(text, encoding="utf-8")
    return written


def adapter_of(network: nn.Module) -> UserAdapter | None:
    return vars(network).get("lhts_user_adapter")


def set_adapter_of(network: nn.Module, adapter: UserAdapter | None) -> None:
    vars(network)["lhts_user_adapter"] = adapter


def _read_settings(name: str, **location: Any) -> dict[str, Any] | None:
    path = find_adapter_config_file(name, **location)
    return None if path is None else {**json.loads(Path(path).read_bytes())}


def adapter_base(name: str | os.PathLike[str], **location: Any) -> str | None:
    """Return the Hub id or absolute path of the base model of the adapter `name`, or None if it is no adapter."""
    name = os.fspath(name)
    settings = _read_settings(name, **location)
    if settings is None:
        return None
    if not (base := settings.get("base_model_name_or_path")):
        raise ValueError(
            f"The adapter {name} does not name its base model. Set `base_model_name_or_path` in its "
            f"{ADAPTER_CONFIG_NAME}."
        )
    inside = os.path.join(name, location.get("subfolder", ""), base)  # an export has its base model inside
    return next((os.path.abspath(path) for path in (inside, base) if os.path.isdir(path)), base)


def read_adapter(name: str, **location: Any) -> UserAdapter:
    """Read the settings and weights of the adapter in a folder or on the Hub."""
    settings = _read_settings(name, **location)
    path = cached_file(name, SAFETENSORS_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False, **location)
    if settings is None or path is None:
        raise OSError(
            f"The adapter {os.path.join(name, location.get('subfolder', ''))} needs both {ADAPTER_CONFIG_NAME} and "
            f"{SAFETENSORS_WEIGHTS_NAME}. Restore them, or save it again with peft's `save_pretrained`."
        )
    return UserAdapter(settings, {key: value.clone() for key, value in load_file(path).items()})


@contextmanager
def _quiet_peft() -> Iterator[None]:
    """Hide peft's remarks on tied and saved embeddings and on layouts, which the functions here deal with."""
    with warnings.catch_warnings():
        known = "tie_word_embeddings|save_embedding_layers|fan_in_fan_out|the vocabulary was not modified"
        warnings.filterwarnings("ignore", f"(?s).*({known})")
        yield


def _refuse_prompt_learning(config: PeftConfig) -> None:
    if config.is_prompt_learning:
        raise ValueError(
            "A peft prompt-learning model cannot be a base model, as it adds tokens of its own to every prompt. "
            "Start from its base model, or from a LoRA finetune."
        )


def _plain_update(layer: Any) -> FrozenUpdate | None:
    """Return a peft layer's effect as one update, or None unless it is plain, unmerged LoRA on a linear layer."""
    if not isinstance(layer, lora.LoraLayer) or not isinstance(layer.get_base_layer(), nn.Linear | Conv1D):
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    is_plain = not any(name in layer.lora_variant or layer.lora_bias.get(name) for name in names)
    if not names or not is_plain or layer.merged or isinstance(layer, lora.ParamWrapper):
        return None
    downs: Any = layer.lora_A
    ups: Any = layer.lora_B
    down = torch.cat([downs[name].weight.detach().float() for name in names])
    return FrozenUpdate(down, torch.cat([layer.scaling[name] * ups[name].weight.detach().float() for name in names], 1))


def _is_peft_layer(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _merge_rest(model: PeftModel, network: Network) -> None:
    """Merge the adapted layers that are left. The output layer first gets its own weights, if it needs them."""
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    if not all(can_be_added_to(layer) for layer in network.modules() if _is_peft_layer(layer)):
        raise ValueError(
            "This adapter is more than plain LoRA, so it has to be merged, which quantized or offloaded weights do "
            "not allow. Load the model in bf16 or float32, with no offloading."
        )
    if any(map(_is_peft_layer, ends)):
        for layer in ends[1].modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.detach().clone())
    dtypes = {
        weight: weight.dtype for layer in filter(_is_peft_layer, network.modules()) for weight in layer.parameters()
    }
    for weight in dtypes:
        weight.data = weight.data.float()  # so that the sums are rounded only once, and without bias
    try:
        model.merge_and_unload()
    except NotImplementedError as error:
        raise ValueError(f"This adapter cannot be part of a base model, as peft cannot merge it: {error}") from error
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        if dtypes.get(weight, weight.dtype) != weight.dtype:
            weight.data = round_without_bias(weight.data, dtypes[weight], generator)
    if network.get_input_embeddings().weight is not network.get_output_embeddings().weight:
        for config in (network.config, network.config.get_text_config()):
            config.tie_word_embeddings = False
        network.all_tied_weights_keys = network.get_expanded_tied_weights_keys(all_submodels=True)


@torch.no_grad()
def _flatten(model: PeftModel) -> Network:
    """Turn a peft model, in place, into a stock network that predicts the same.

    Plain LoRA inside the blocks stays beside the weights (see frozen_updates.py), and everything else is merged.
    """
    network: Any = model.get_base_model()
    updates: Updates = {}
    layer: Any
    for name, layer in list(network.named_modules()):
        if layer is not network.get_output_embeddings() and (update := _plain_update(layer)):
            network.set_submodule(name, layer.get_base_layer())
            updates[name] = update
    if any(map(_is_peft_layer, network.modules())):
        _merge_rest(model, network)
    vars(network).pop("peft_config", None)
    attach_updates(network, updates)
    for weight in network.parameters():
        weight.requires_grad_(type(weight) is nn.Parameter and weight.is_floating_point())
    return network


def apply_adapter(network: Network, adapter: UserAdapter) -> None:
    """Make a freshly loaded base model the user's finetune of it."""
    config = PeftConfig.from_peft_type(**{**copy.deepcopy(adapter.settings), "inference_mode": True})
    _refuse_prompt_learning(config)
    if is_offloaded(network) and not all(".lora_A." in key or ".lora_B." in key for key in adapter.weights):
        raise ValueError("This adapter replaces some weights, so its model cannot be offloaded. Load it whole.")
    with torch.random.fork_rng(devices=[]), _quiet_peft():
        torch.default_generator.manual_seed(0)  # some methods draw values that they do not save
        old = len(network.get_input_embeddings().weight)
        if (rows := adapter.embedding_rows(network)) not in (0, old):
            network.resize_token_embeddings(rows, mean_resizing=False)
            for end in (network.get_input_embeddings(), network.get_output_embeddings()):
                end.weight.data[old:] = end.weight.data[:old].mean(0)  # for rows that the adapter does not hold
        config.base_model_name_or_path = network.name_or_path
        model = PeftModel(network, config)
        for layer in network.modules():
            if isinstance(layer, lora.LoraLayer) and layer.get_base_layer().weight.is_meta:
                layer.lora_A.to_empty(device="cpu")
                layer.lora_B.to_empty(device="cpu")
        try:
            result: Any = set_peft_model_state_dict(model, adapter.weights)
            wrong = [key for key in (*result.unexpected_keys, *result.missing_keys) if ".lora_" in key]
        except (RuntimeError, KeyError) as error:
            wrong = [" ".join(str(error).split())[:300]]
        if wrong:
            raise ValueError(
                f"This adapter does not fit the base model {network.name_or_path}, at {wrong[0]}. Name the model that "
                f"it was trained on as `base_model_name_or_path` in its {ADAPTER_CONFIG_NAME}."
            )
        _flatten(model)
    set_adapter_of(network.eval(), adapter)


def flattened_copy(model: PeftModel) -> Network:
    """Return a stock network that predicts as a loaded peft model does. If one adapter is active, it records that."""
    _refuse_prompt_learning(model.active_peft_config)
    model = copy.deepcopy(model)
    adapter = None
    with _quiet_peft():
        if len(model.active_adapters) == 1:
            name = model.active_adapters[0]
            weights = get_peft_model_state_dict(model, adapter_name=name)
            settings = json.loads(json.dumps(model.peft_config[name].to_dict(), default=sorted))
            adapter = UserAdapter(settings, {k: v.detach().cpu().contiguous().clone() for k, v in weights.items()})
        network = _flatten(model)
    set_adapter_of(network, adapter)
    return network


def save_updates(updates: Updates, folder: Path) -> None:
    named = {f"{name}.{part}": value for name, update in updates.items() for part, value in update._asdict().items()}
    save_file({key: value.contiguous() for key, value in named.items()}, folder / UPDATES_FILE)


def load_updates(name: str, **location: Any) -> Updates:
    tensors = load_file(str(cached_file(name, UPDATES_FILE, **location)))
    layers = {key.rpartition(".")[0] for key in tensors}
    return {layer: FrozenUpdate(tensors[f"{layer}.down"], tensors[f"{layer}.up"]) for layer in layers}


# ---- lhts_hf.model.loading ----

"""Loading a stock causal LM, a peft adapter on one, or a tokenizer, with a clear error if a file is damaged."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from accelerate.utils import align_module_device, has_offloaded_params
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file
from transformers.utils.hub import resolve_revision
from transformers.utils.logging import set_tqdm_hook


ModelOrName = nn.Module | str | os.PathLike[str]
Origin = dict[str, Any]  # a checkpoint's `name`, `revision` and `subfolder`, and the options for reaching the Hub

ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_SETTINGS_FILES = ("*config.json", "tokenizer.json", "*.index.json")
_PATIENCE = 3  # A progress bar appears after this many seconds of loading or saving.

# bitsandbytes warns that it lacks a kernel for repacked weights, but `keep_4bit_layout` never lets it repack any.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


def access_options(options: Origin) -> Origin:
    """Return the options that say how to reach the Hub. They are kept in memory, and never saved."""
    return {key: options[key] for key in ACCESS_OPTIONS if options.get(key) is not None}


def location_options(options: Origin) -> Origin:
    """Return the options that are needed to find other files of the same model."""
    return access_options(options) | {key: options[key] for key in ("revision", "subfolder") if options.get(key)}


def inside(origin: Origin, folder: str) -> Origin:
    """Return the location options of a folder inside a checkpoint."""
    return location_options(origin) | {"subfolder": os.path.join(origin.get("subfolder") or "", folder)}


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def base_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without any adapter, under the names that the stock model uses."""
    weights = network.state_dict()
    for name, module in network.named_modules():
        if name.endswith(".base_layer"):  # if it is offloaded, transformers cannot find it by its stock name
            with align_module_device(module, "cpu" if has_offloaded_params(module) else None):
                weights |= module.state_dict(prefix=f"{name}.")
    return {key.replace(".base_layer.", "."): value for key, value in weights.items() if not is_adapter_weight(key)}


def damaged(name: object, cause: object) -> OSError:
    return OSError(f"The model {name} is damaged or incomplete: {cause}. Restore it, or use an earlier one.")


@contextmanager
def explaining_damage(name: str | os.PathLike[str]) -> Iterator[None]:
    """If loading from `name` fails because of a broken file, say so in one line."""
    try:
        yield
    except SafetensorError as error:
        raise damaged(name, error) from error
    except Exception as error:  # the libraries fail in many ways on a file that holds something else
        for path in (path for pattern in _SETTINGS_FILES for path in Path(name).glob(pattern)):
            with suppress(ValueError):
                if isinstance(json.loads(path.read_bytes()), dict):
                    continue
            raise damaged(name, f"{path.name} does not hold a JSON object") from error
        raise


@contextmanager
def bars_if_slow() -> Iterator[None]:
    """Show transformers' bars for loading and saving weights only if that takes long. Downloads keep theirs."""

    def delayed(factory: Any, args: Any, kwargs: Any) -> Any:
        kwargs = {"delay": _PATIENCE, **kwargs}
        return factory(*args, **kwargs) if previous is None else previous(factory, args, kwargs)

    previous = set_tqdm_hook(delayed)
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def keep_4bit_layout(network: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights, and undo it where the model has run already.

    On a processor with AVX512-BF16 it repacks them in the first pass. They then seem to be other weights than the
    stored ones, and pass no gradient to the layers before them.
    """
    layer: Any
    for layer in network.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
            state = layer.weight.quant_state
            if getattr(state, "packing_format_for_cpu", False):
                scales = state.absmax.T.flatten().float()
                layer.state_dict()  # this unpacks the weights, but bitsandbytes 0.50 leaves plain scales transposed
                if not state.nested:
                    state.absmax = scales


def refuse_other_engines(name: str | os.PathLike[str]) -> None:
    given = os.fspath(name).lower()
    if given.startswith(("http://", "https://")) or (given.endswith(".gguf") and os.path.isfile(name)):
        raise ValueError(
            "A GGUF file or a server's URL can only write replies: in `LLM`, `lhts generate`, tasks, `serve` and the "
            "playground. Here, give the model's Hub id or folder."
        )


def load_causal_lm(name: str, **kwargs: Any) -> tuple[Network, str, str | None]:
    """Load a stock model from safetensors, and return it with the name and revision that find it again.

    If `name` is a peft adapter, the result is its base model with the adapter on it, under the base model's name.
    """
    refuse_other_engines(name)
    access = {key: kwargs[key] for key in ("token", "local_files_only", "cache_dir") if key in kwargs}
    revision = resolve_revision(name, kwargs.pop("revision", None), **access)
    location = location_options({**kwargs, "revision": revision})
    with explaining_damage(name):
        base = adapter_base(name, **location)
    if base is None:
        return _load_stock(name, revision, **kwargs)
    adapter = load_user_adapter(name, **location)
    adapter.name, adapter.revision = _lasting_name(name, revision, kwargs.pop("subfolder", ""))
    try:
        model, base, revision = _load_stock(
            base, resolve_revision(base, adapter.settings.get("revision"), **access), **kwargs
        )
    except OSError as error:
        raise OSError(
            f"Could not load {base}, the base model of the adapter {name}: {error}\nIf it has moved, change "
            "`base_model_name_or_path` in the adapter's adapter_config.json."
        ) from error
    apply_adapter(as_plain_model(model), adapter)
    return model, base, revision


def load_user_adapter(name: str, **location: Any) -> UserAdapter:
    """Read a peft adapter's files, with the tokenizer that is saved beside them, if there is one."""
    with explaining_damage(name):
        adapter = read_adapter(name, **location)
    adapter.tokenizer = find_tokenizer((name, location.pop("revision", None)), **location)
    return adapter


def _lasting_name(name: str, revision: Any, subfolder: str) -> tuple[str, str | None]:
    """Return a name that finds the same model later: a folder's absolute path, or a Hub id with its commit."""
    if os.path.isdir(name):
        return os.path.abspath(os.path.join(name, subfolder)), None
    return name, getattr(revision, "resolved", revision)


def _load_stock(name: str, revision: Any, **kwargs: Any) -> tuple[Network, str, str | None]:
    if revision is not None:
        kwargs["revision"] = revision
    with explaining_damage(name), bars_if_slow():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, **{"use_safetensors": True, **kwargs, "output_loading_info": True}
        )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(
            f"{name} lacks weights for {sorted(report['missing_keys'])[:3]}, which would be random. "
            "Give a complete causal language model."
        )
    keep_4bit_layout(model)
    name, revision = _lasting_name(name, revision, kwargs.get("subfolder", ""))
    vars(model)["lhts_read_from"] = name  # `name_or_path` may be relative to a folder that is no longer the current one
    return model, name, revision


def folders_of(network: nn.Module) -> list[str]:
    """Return the local folders that a network's weights, and any adapter of the user's on it, were read from."""
    adapter = adapter_of(network)
    names = [vars(network).get("lhts_read_from") or getattr(network, "name_or_path", ""), adapter and adapter.name]
    return [os.path.abspath(name) for name in names if name and os.path.isdir(name)]


def find_tokenizer(*sources: tuple[str | None, str | None], **kwargs: Any) -> PreTrainedTokenizerBase | None:
    """Load the tokenizer of the first (name, revision) that has one, or None."""
    for name, revision in sources:
        with explaining_damage(name or ""), suppress(OSError):
            if name and cached_file(name, "tokenizer_config.json", revision=revision, **kwargs):
                return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, **kwargs)
    return None


def as_plain_model(model: Any) -> Network:
    """Return a loaded model as a plain causal LM. A peft model is copied, and the copy keeps its adapter's effect."""
    model = getattr(model, "_orig_mod", model)  # undo torch.compile
    if isinstance(model, PeftModel):
        keep_4bit_layout(model)
        model = flattened_copy(model)
        if adapter_of(model) is None:
            absorb_updates(model)
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(
            f"The base model must be a causal language model, not {type(model).__name__}. "
            "Load it with AutoModelForCausalLM."
        )
    if model.config.model_type == "lhts":
        raise ValueError("This is already an LHTS model. Use it as it is, or load it with `from_pretrained`.")
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise ValueError(
            "This model has adapter layers inside it. Give the adapter's folder or Hub id, or the `peft.PeftModel` "
            "itself. To go without the adapter, load the base model afresh."
        )
    keep_4bit_layout(model)
    return cast(Network, model)


# ---- lhts_hf.model.memory ----

"""How many sequences and tokens fit in a device's free memory, and what to say when the memory runs out."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from transformers import PreTrainedConfig


_BYTES_PER_TOKEN_ID = 24  # Each sequence has a row in six float32 tables over the vocabulary.
_BYTES_PER_PARTICLE = 4096  # Each sequence needs at least this much for its KV cache and its tokens.
# A batch is planned to take these shares of the free memory. The rest is left for activations and for copies.
_CACHE_SHARE = 0.5
_TABLES_SHARE = 0.25
_ALLOCATOR_MESSAGES = ("can't allocate memory", "not enough memory", "out of memory")


def free_memory(device: torch.device) -> int:
    """Return the bytes that can still be allocated on `device`, counting those that torch has reserved but not used."""
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    if device.type in ("cuda", "xpu"):
        unused = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + unused
    return psutil.virtual_memory().available


def cache_bytes_per_token(network: Network) -> int:
    """Return the size of one token's keys and values in all layers, or 0 for a model without attention.

    Layers with a sliding window or a recurrent state are counted as full attention, so this is an upper bound for them.
    """
    config = network.config.get_text_config()
    layers = config.per_layer_config if config.is_heterogeneous else [config] * getattr(config, "num_hidden_layers", 0)
    width = network.get_input_embeddings().weight.shape[1]
    return 2 * sum(_key_width(layer, width) for layer in layers) * network.dtype.itemsize


def _key_width(layer: PreTrainedConfig, model_width: int) -> int:
    """Return how many numbers one token's keys have in a layer, or 0 if it has no attention."""
    heads = getattr(layer, "num_attention_heads", None)
    if not heads or not isinstance(heads, int):
        return 0
    shared_heads = getattr(layer, "num_key_value_heads", None) or heads
    head_size = getattr(layer, "head_dim", None) or model_width // heads
    return head_size * (shared_heads if isinstance(shared_heads, int) else heads)


def tokens_that_fit(network: Network) -> int | None:
    """Return how many tokens a batch should hold in the KV cache at most, or None if the cache does not grow.

    On several devices, each is taken to hold the same share of the cache as it does of the weights.
    """
    if not (token_bytes := cache_bytes_per_token(network)):
        return None
    first = execution_device(network.get_input_embeddings())
    sizes: Counter[torch.device] = Counter()
    for weight in network.parameters():
        sizes[first if weight.is_meta else weight.device] += weight.numel()
    room = min(free_memory(device) * sizes.total() / size for device, size in sizes.items())
    return max(1, int(_CACHE_SHARE * room / token_bytes))


def _row_bytes(network: Network) -> int:
    return _BYTES_PER_TOKEN_ID * network.get_output_embeddings().weight.shape[0] + _BYTES_PER_PARTICLE


def rows_that_fit(network: Network) -> int:
    """Return how many sequences a batch should hold at most, given their tables of next-token probabilities."""
    memory = free_memory(execution_device(network.get_output_embeddings()))
    return max(1, int(_TABLES_SHARE * memory / _row_bytes(network)))


def check_room(policy: Policy, pools: int, num_particles: int) -> None:
    """Refuse `num_particles` for each of `pools` prompts if their tables alone exceed the device's free memory."""
    memory = free_memory(policy.device)
    limit = max(1, memory // (pools * _row_bytes(policy.network)))
    if num_particles > limit:
        raise ValueError(
            f"`num_particles={num_particles}` is over the limit of {limit:,} for {pools} sequence(s) of this model in "
            f"{memory / 2**30:.1f} GiB of free memory. Use fewer particles, such as 4 to 32, or fewer prompts at once."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. The allocators of the CPU and of MPS raise a plain `RuntimeError`."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return type(error) is RuntimeError and any(words in str(error) for words in _ALLOCATOR_MESSAGES)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turn any failed allocation into a `torch.OutOfMemoryError` whose message ends with `remedy`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise torch.OutOfMemoryError(f"The device ran out of memory. {remedy}") from error


# ---- lhts_hf.model.merging ----

"""Merge the adapter with the weights for one temperature, so that a trained model decodes at a stock one's cost.

The results are kept beside the model, which is not changed, and are reused until the temperature or a weight changes.
Writing to a weight's `.data` leaves no trace, so each call of `merged_weights` reads the weights, at about the cost of
one token. Call it once for a request, and not for each token.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


_MEMORY_SHARE = 0.25  # of the free memory, which is what a batch leaves of it
_RANK_STEP = 8  # A GPU's fast kernels need rows of a multiple of this length.


class _Latest(NamedTuple):
    settings: list[object]  # the strength, the layers with their scales, and which base weights were used
    adapter: Tensor  # a copy of the adapter's weights
    fingerprint: Tensor  # of the base weights
    weights: Merged


_latest: WeakKeyDictionary[nn.Module, _Latest] = WeakKeyDictionary()


def _merged_layer(layer: ScaledLoraLinear, strength: float) -> MergedLayer:
    """Return the layer's weight with its adapter where 1 - T is `strength`, and with any frozen update that it has."""
    weight = layer.weight.T if layer.fan_in_fan_out else layer.weight
    down, up = (part.get_parameter("default.weight").float() for part in (layer.lora_A, layer.lora_B))
    update = FrozenUpdate(down, layer.factor(strength) * up)
    for frozen in frozen_updates(layer).values():
        update = update.plus(frozen.to(weight.device))
    if torch.finfo(weight.dtype).bits >= 32:
        return MergedLayer(weight + update.up @ update.down)
    spare = -len(update.down) % _RANK_STEP
    widened = torch.cat([weight, pad(update.up, (0, spare)).to(weight.dtype)], 1)
    return MergedLayer(widened, pad(update.down, (0, 0, 0, spare)).to(weight.dtype))


def _fingerprint(weights: list[Tensor]) -> Tensor:
    """Summarise the weights, so that a change to them can be detected.

    A product with a fixed vector shows entries that have changed places. A sum of bits shows the smallest change.
    """
    probe = torch.arange(max(weight.shape[1] for weight in weights), device=weights[0].device).cos()
    parts = []
    for weight in weights:
        parts.append(weight.detach().mv(probe[: weight.shape[1]].to(weight.dtype)).view(torch.int16))
        parts.append(weight.detach().reshape(1, -1).view(torch.int16).sum(1, dtype=torch.int16))
    return torch.cat(parts)


@torch.no_grad()
def merged_weights(network: Network, temperatures: Tensor) -> Merged | None:
    """Return each adapted layer's merged weight, for rows that all have one temperature.

    The result is None if the temperatures differ, or if merging would take too much memory.
    """
    strength, *others = (1 - temperatures).unique().tolist()
    layers = [module for module in network.modules() if isinstance(module, ScaledLoraLinear)]
    bases = [layer.weight for layer in layers]
    if others or not layers or network.training or autocast_dtype(bases[0].device):
        return None
    if not all(can_be_added_to(layer.base_layer) and layer.weight.device == bases[0].device for layer in layers):
        return None
    factors = [part.get_parameter("default.weight") for layer in layers for part in (layer.lora_A, layer.lora_B)]
    adapter = nn.utils.parameters_to_vector(factors)
    scales = [(layer, layer.scaling["default"]) for layer in layers]
    settings = [strength, *scales, *((base.data_ptr(), base._version, base.dtype) for base in bases)]
    fingerprint = _fingerprint(bases)
    latest = _latest.get(network)
    is_same = latest is not None and latest.settings == settings and torch.equal(latest.adapter, adapter)
    if latest is not None and is_same and torch.equal(latest.fingerprint, fingerprint):
        return latest.weights
    del latest
    forget_merged(network)
    if sum(base.nbytes for base in bases) > _MEMORY_SHARE * free_memory(bases[0].device):
        return None
    weights: Merged = {layer: _merged_layer(layer, strength) for layer in layers}
    _latest[network] = _Latest(settings, adapter, fingerprint, weights)
    return weights


def forget_merged(network: nn.Module) -> None:
    _latest.pop(network, None)


# ---- lhts_hf.model.reference ----

"""Recording which model the reference p is, and finding that very model again when a checkpoint is loaded."""

import copy
import os
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
)
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import CONFIG_NAME, cached_file


REFERENCE_FOLDER = "reference"
NO_REFERENCE = (
    "This needs the base model, and the checkpoint was published without it. Pass it to "
    "`LHTSForCausalLM.from_pretrained` as `ref_model=`."
)
COPIED_BASE = "copied_base"  # a key of `config.card`
# These entries of a config change no prediction.
_BOOKKEEPING = ("dtype", "use_cache", "transformers_version", "architectures", "_token_id", "quantization_config")


def checksums(network: nn.Module, with_adapter: bool = False) -> list[str]:
    """Return checksums of the base weights rounded to bf16 and to fp16, so that one matches in any loaded precision.

    They are sums over bit patterns, which do not change when transformers renames, fuses or transposes weights.
    A user's own adapter counts among the base weights.
    """
    weights = (weight for name, weight in named_weights(network) if with_adapter or not is_adapter_weight(name))
    totals = {torch.bfloat16: [0, 0], torch.float16: [0, 0]}
    for weight in chain(weights, *frozen_updates(network).values()):
        # The parts are sized to fit a CPU's cache, or to keep a GPU busy. The host waits once for each precision.
        parts = weight.flatten().split(1 << 18 if weight.is_cpu else 1 << 26)
        for dtype, total in totals.items():
            patterns = (part.to(dtype).view(torch.int16).int() for part in parts)
            sums = torch.stack([torch.stack([bits.sum(), bits.square().sum()]) for bits in patterns]).sum(0).tolist()
            total[0] += sums[0]
            total[1] += sums[1]
    return [f"{total % 2**64:016x}{squares % 2**64:016x}" for total, squares in totals.values()]


def check_is_base(network: nn.Module, expected: list[str], description: str) -> None:
    """Refuse a network unless it has one of the `expected` checksums. Quantized weights have none to compare."""
    if expected and not getattr(network, "is_quantized", False) and not set(checksums(network)) & set(expected):
        raise ValueError(
            f"Wrong base model: the weights of {description} are not those that this checkpoint was trained from. "
            "Pass the original model, or its folder, as `ref_model=`."
        )


def check_reloadable(network: Network) -> None:
    """Refuse the text half of a larger model, such as Emu3's, which transformers cannot build from its own config."""
    config_class = type(network.config)
    if config_class.__module__.startswith("transformers.models.") and config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"A checkpoint of {type(network).__name__} could not be loaded again, because AutoModelForCausalLM does "
            f"not know {config_class.__name__}. It can generate, but cannot be trained or saved."
        )


def _quantization(config: LHTSConfig) -> Origin:
    """Return the loading options that quantize p as it was when it was wrapped."""
    settings = getattr(config.text_config, "quantization_config", None)
    if settings is None:
        return {}
    settings = AutoQuantizationConfig.from_dict(settings if isinstance(settings, dict) else settings.to_dict())
    return {"quantization_config": settings, "dtype": config.text_config.dtype}


def holds_reference(origin: Origin) -> bool:
    """Return whether the checkpoint at `origin` has a copy of p inside."""
    location = inside(origin, REFERENCE_FOLDER)
    return bool(cached_file(origin["name"], CONFIG_NAME, _raise_exceptions_for_missing_entries=False, **location))


def load_base(
    config: LHTSConfig,
    origin: Origin,
    adapter: UserAdapter | None,
    ref_model: ModelOrName | None = None,
    /,
    **kwargs: Any,
) -> Network:
    """Load a checkpoint's p, which is `ref_model` if given, else the model that it names, else the copy inside it.

    `adapter` is the user's own, which the checkpoint holds. It is put on a base model that comes without it.
    """
    is_stored = ref_model is None and config.base_model_name_or_path is None
    if ref_model is not None and not isinstance(ref_model, str | os.PathLike):
        model, name = as_plain_model(ref_model), "`ref_model`"
        if model is ref_model and (adapter is not None or adapter_of(model) is not None):
            model = copy.deepcopy(model)  # the caller's stays as it is
    else:
        model, name = _load_named_base(config, origin, ref_model, kwargs)
    expected = config.base_model_checksums or []
    if adapter is None:
        absorb_updates(model)  # older checkpoints knew a user's adapter only as merged weights
        check_is_base(model, expected, name)
    elif is_stored or adapter_of(model) is not None:
        if is_stored:
            attach_updates(model, load_updates(origin["name"], **inside(origin, BASE_ADAPTER_FOLDER)))
            set_adapter_of(model, adapter)
        check_is_base(model, expected[-2:], name)
    else:
        is_pinned = len(expected) > 2  # otherwise only the whole of p has checksums
        check_is_base(model, expected[:2] if is_pinned else [], name)
        apply_adapter(model, adapter)
        check_is_base(model, [] if is_pinned else expected, name)
    return model


def _load_named_base(
    config: LHTSConfig, origin: Origin, ref_model: str | os.PathLike[str] | None, kwargs: dict[str, Any]
) -> tuple[Network, str]:
    kwargs.update(access_options(origin))
    if quantization := _quantization(config):
        kwargs = quantization | kwargs
        kwargs.pop("config", None)  # it would say that the stored weights are quantized already
    if ref_model is not None:
        name = os.fspath(ref_model)
    elif config.base_model_name_or_path is not None:
        name = config.base_model_name_or_path
        kwargs["revision"] = config.base_model_revision
    elif not holds_reference(origin):
        raise OSError(NO_REFERENCE)
    else:
        name = origin["name"]
        kwargs |= inside(origin, REFERENCE_FOLDER)
        if config.kind == "full":  # this p has its own config, and may be another kind of model than q
            kwargs.pop("config", None)
    if config.base_adapter is not None and (own := kwargs.pop("config", None)) is not None:
        # The adapter may have added tokens or untied the output layer, so its base model needs its own config.
        kwargs.setdefault("attn_implementation", own._attn_implementation)
        kwargs["dtype"] = own.dtype if kwargs.get("dtype") in (None, "auto") else kwargs["dtype"]
    try:
        return load_causal_lm(name, **kwargs)[0], name
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not load this checkpoint's base model from {os.path.join(name, kwargs.get('subfolder', ''))}: "
            f"{error}\nIf it has moved, pass it to `from_pretrained` as `ref_model=`."
        ) from error


def note_copied_base(config: LHTSConfig, name: str | None) -> None:
    """Remember that the p saved inside this checkpoint is the Hub's model `name`, which is not ours to upload."""
    if name and not (os.path.isabs(name) or os.path.exists(name)):
        config.card = {**(config.card or {}), COPIED_BASE: name}


def _behaviour(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in without_paths(settings).items() if not str(key).endswith(_BOOKKEEPING)}
    return {key: _behaviour(value) if isinstance(value, dict) else value for key, value in kept.items()}


def pin_base(config: LHTSConfig, network: Network, origin: Origin) -> None:
    """Record `network` as p. Its name is kept only if loading that name gives the very same weights.

    With a user's adapter, the name is its base model's, and that model's checksums come before those of p.
    """
    own = checksums(network)
    adapter = adapter_of(network)
    name = config.base_model_name_or_path
    revision = config.base_model_revision
    config.update({"base_model_name_or_path": None, "base_model_revision": None, "base_model_checksums": own})
    if not name:
        return
    options = access_options(origin) | _quantization(config)
    try:
        named, name, revision = load_causal_lm(name, revision=revision, trust_remote_code=False, **options)
    except (OSError, ValueError, RuntimeError):
        note_copied_base(config, name)
        return
    found = checksums(named)
    if adapter is not None:
        if not getattr(named, "is_quantized", False):
            nn.Module.to(named, network.dtype)  # what is merged depends on the precision
        try:
            apply_adapter(named, adapter)
        except ValueError:  # the model was changed before it got its adapter
            return
        if _behaviour(named.config.to_dict()) != _behaviour(network.config.to_dict()):
            return
        found += checksums(named)
    exact = {torch.bfloat16: slice(0, 1), torch.float16: slice(1, 2)}.get(network.dtype, slice(0, 2))
    if found[-2:][exact] == own[exact]:
        config.update({"base_model_name_or_path": name, "base_model_revision": revision, "base_model_checksums": found})


# ---- lhts_hf.model.start_token ----

"""Choosing what a row begins and ends with, so that p is the model as it is normally prompted."""

import os
import warnings
from contextlib import suppress
from itertools import takewhile

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase


_ANY_REPLY = "Zqx"


def token_ids(value: int | list[int] | None, network: Network) -> list[int]:
    """Return those ids in a config's `value` that the network has."""
    ids = value if isinstance(value, list | tuple) else [value]
    size = network.get_input_embeddings().weight.shape[0]
    return [token for token in ids if token is not None and 0 <= token < size]


def check_start_token(network: Network, start_token_id: int | None) -> None:
    if start_token_id is not None and not token_ids(start_token_id, network):
        size = len(network.get_input_embeddings().weight)
        raise ValueError(f"`start_token_id` must be one of the model's {size} tokens, not {start_token_id}.")


def added_opening(tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Return the tokens that a tokenizer puts before plain text, such as Llama's BOS. GPT-2 and Qwen have none."""
    if tokenizer is None or not (added := tokenizer.encode("")):
        return []
    return list(takewhile(added.__contains__, tokenizer.encode("a")))


def empty_prompt_token(network: Network, tokenizer: PreTrainedTokenizerBase | None) -> int | None:
    """Return the token that stands for an empty prompt, which is BOS, else EOS, or None if the network has neither.

    The tokenizer's ids come first, because a config that was written by hand often keeps its family's defaults.
    """
    configs = (network.config.get_text_config(), network.generation_config)
    given = [*added_opening(tokenizer), *(getattr(source, "bos_token_id", None) for source in (tokenizer, *configs))]
    given += [getattr(source, "eos_token_id", None) for source in (tokenizer, *configs)]
    return next((token for ids in given for token in token_ids(ids, network)), None)


def base_tokenizer(config: LHTSConfig, options: Origin) -> PreTrainedTokenizerBase | None:
    """Load the tokenizer that is stored with the base model, which was loaded with `options`."""
    name = config.base_model_name_or_path
    subfolder = "" if os.path.isdir(name or "") else options.get("subfolder", "")  # a folder's name includes it
    try:
        return find_tokenizer((name, config.base_model_revision), subfolder=subfolder, **access_options(options))
    except (ImportError, OSError, ValueError) as error:
        warnings.warn(
            f"The tokenizer of {name} does not load, so BOS and the end tokens are those of its config: {error}",
            stacklevel=3,
        )
        return None


def sample_chat(tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Return the tokens of a short question in the chat template, or none if no template can render it."""
    if tokenizer is not None and getattr(tokenizer, "chat_template", None):
        with suppress(TemplateError, TypeError, ValueError):
            chat = [{"role": "user", "content": "a"}]
            text = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
            return tokenizer.encode(text, add_special_tokens=False)
    return []


def with_turn_ends(end_token_ids: list[int], tokenizer: PreTrainedTokenizerBase, vocabulary_size: int) -> list[int]:
    """Add to a config's end tokens the tokenizer's EOS, and the special token that ends a reply in its template."""
    ends = [*end_token_ids, tokenizer.eos_token_id]
    if getattr(tokenizer, "chat_template", None):
        with suppress(TemplateError, TypeError, ValueError):
            chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANY_REPLY}]
            _, found, ending = str(tokenizer.apply_chat_template(chat, tokenize=False)).rpartition(_ANY_REPLY)
            special = [(index, token) for index, token in tokenizer.added_tokens_decoder.items() if token.special]
            ends += [index for index, token in special if found and ending.lstrip().startswith(token.content)]
    return [token for token in dict.fromkeys(ends) if token is not None and token < vocabulary_size]


# ---- lhts_hf.model.temperatures ----

"""Check the temperatures that callers give."""

from collections.abc import Sequence

import torch
from torch import Tensor

Temperature = float | Sequence[float] | Tensor


def as_temperatures(value: Temperature, name: str, rows: int | None = None, allow_zero: bool = False) -> Tensor:
    """Return `value` as a 1-D float32 tensor on the CPU, with one entry for each of `rows` if that is given."""
    try:
        given = torch.as_tensor(value)
        values = given.detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"`{name}` must be a number or one number per row, not {value!r}.") from None
    if given.dtype == torch.bool or values.ndim > 1 or values.numel() == 0:
        raise ValueError(f"`{name}` must be a number or a flat list of numbers, not {value!r}.")
    if not (values.isfinite() & (values >= 0 if allow_zero else values > 0)).all():
        bound = "0 (greedy) or more" if allow_zero else "above 0"
        raise ValueError(f"`{name}` must be finite and {bound}, not {value!r}.")
    if (((values < 0.999e-6) & (values != 0)) | (values > 1e6)).any():
        raise ValueError(f"`{name}` must be from 1e-6 to 1e6, not {value!r}. For greedy decoding, use `temperature=0`.")
    if rows is None:
        return values.reshape(-1)
    if values.ndim == 1 and len(values) != rows:
        raise ValueError(f"`{name}` has {len(values)} values for {rows} rows. Give one number, or one per row.")
    return values.expand(rows).clone()


# ---- lhts_hf.core.intervals ----

"""Compute 95% intervals by the jackknife over prompts. A difference between samplers on the same prompts is paired."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import t as student_t


class Estimate(TypedDict):
    """A figure with its standard error and its 95% interval."""

    value: float
    standard_error: float
    low: float
    high: float


def from_leave_one_out(value: float, without_each: np.ndarray) -> Estimate | None:
    """Return an interval from a statistic's values with each item left out in turn, or None if any is undefined."""
    count = len(without_each)
    if count < 2 or not np.isfinite([value, *without_each]).all():
        return None
    error = float(np.sqrt((count - 1) * without_each.var()))
    margin = float(student_t.ppf(0.975, count - 1)) * error
    return {"value": float(value), "standard_error": error, "low": float(value - margin), "high": float(value + margin)}


def jackknife(statistic: Callable[..., Any], *columns: np.ndarray) -> Estimate | None:
    """Return an interval for `statistic` of the columns' means. Each column has one number for each prompt."""
    count = len(columns[0])
    with np.errstate(divide="ignore", invalid="ignore"):
        without_each = statistic(*((column.sum() - column) / (count - 1) for column in columns))
        return from_leave_one_out(statistic(*(column.mean() for column in columns)), without_each)


def grouped_jackknife(statistic: Callable[[np.ndarray], float], count: int, groups: int) -> Estimate | None:
    """Return an interval by leaving out whole groups. The costly `statistic` is given a mask of the items to keep."""
    owners = np.arange(count) % groups
    return from_leave_one_out(statistic(owners >= 0), np.array([statistic(owners != g) for g in np.unique(owners)]))


def mean(column: np.ndarray) -> Estimate | None:
    return jackknife(lambda value: value, column)


def ratio(numerators: np.ndarray, denominators: np.ndarray) -> Estimate | None:
    return jackknife(np.divide, numerators, denominators)


def by_prompt(values: ArrayLike, prompts: int) -> np.ndarray:
    """Average over each prompt's outputs, since those are not independent of each other."""
    return np.asarray(values, dtype=float).reshape(prompts, -1).mean(1)


def show(estimate: Mapping[str, Any] | None, digits: int = 2) -> str:
    """Format a value with the half-width of its interval."""
    if estimate is None:
        return "n/a"
    return f"{estimate['value']:.{digits}f} ± {estimate['high'] - estimate['value']:.{digits}f}"


# ---- lhts_hf.sampling.beams ----

"""Beam search. It follows transformers' defaults, since that is what people would run."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor



class Beams(NamedTuple):
    live: Pool  # best first, weighted by log p
    ended: Pool  # best first, weighted by the mean log p of a token
    rows_run: Tensor


@dataclass
class BeamSearch:
    """Gives the reply of transformers' `generate(num_beams=branches, length_penalty=1.0, early_stopping=False)`.

    A prompt's rows leave the batch as soon as it has finished. A reward is added to a beam's total log p.
    """

    branches: int
    rules: Rules

    def init(self, prompts: Prompts) -> Beams:
        count = len(prompts.input_ids)
        return Beams(Pool.root(count, self.branches), Pool.empty(count, self.branches), torch.zeros(count).long())

    def step(self, state: Beams, prediction: Prediction) -> tuple[Beams, Extension]:
        before = state.live
        wanted = max(2, 1 + len(self.rules.end_token_ids)) * self.branches  # enough to fill the beam if the best end
        steering = self.rules.steering
        width = min(wanted + (SPARE_CANDIDATES if steering else 0), prediction.log_p.shape[1])
        top = self.rules.scores(before, prediction.log_p).topk(width)
        found = torch.stack([top.values, top.indices.float(), prediction.log_p.gather(1, top.indices)]).cpu().double()
        if found.isnan().any():
            raise FloatingPointError(NOT_FINITE)
        scores, tokens, log_probs = found[:, before.rows]
        totals = (before.log_weights[..., None] + scores).flatten(1)
        tokens, log_probs = tokens.flatten(1).long(), log_probs.flatten(1)
        ended = state.ended
        if steering is not None:
            totals, refused = steering.rerank(before, (totals, tokens, log_probs), wanted)
            ended = ended.join(refused)
        totals, places = totals.topk(min(wanted, totals.shape[1]))
        parents = places // width
        tokens = tokens.gather(1, places)
        children = before.take(parents).extend(tokens, totals, log_probs.gather(1, places))

        length = children.tokens.shape[2]
        ends = self.rules.ends(children, parents)
        in_beam = torch.arange(tokens.shape[1]) < self.branches
        finished = children._replace(log_weights=totals / length).only(ends & in_beam & children.accepted)
        ended = ended.join(finished).best(self.branches)
        kept = totals.masked_fill(ends, -math.inf).topk(self.branches).indices
        live = children.only(~ends).take(kept)
        live = live.only(live.accepted | (live.all_rejected & ended.all_rejected)[:, None])
        best = torch.where(live.accepted, live.log_weights / length, live.log_weights)[:, :1]
        live = live.only(best > ended.log_weights[:, -1:])
        extension = extension_of(before, parents.gather(1, kept), live)
        return Beams(live, ended, state.rows_run + before.filled.sum(1)), extension


# ---- lhts_hf.sampling.independent ----

"""Ordinary sampling, a token at a time, of one reply or of several for a vote."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor



class GrowingSamples(NamedTuple):
    live: Pool
    ended: Pool  # each sample keeps its slot, and all weigh the same
    rows_run: Tensor


@dataclass
class IndependentSamples:
    """Draws `branches` independent samples for each prompt. A seed's first sample is the same for any number.

    If it `is_greedy`, it takes the likeliest token, and draws no random numbers.
    """

    branches: int
    rules: Rules
    is_greedy: bool = False

    def init(self, prompts: Prompts) -> GrowingSamples:
        count = len(prompts.input_ids)
        return GrowingSamples(
            Pool.root(count, self.branches), Pool.empty(count, self.branches), torch.zeros(count).long()
        )

    def step(self, state: GrowingSamples, prediction: Prediction) -> tuple[GrowingSamples, Extension]:
        before = live = state.live
        parents = torch.arange(self.branches).expand_as(before.filled)
        scores = self.rules.scores(before, prediction.log_q)
        rows = torch.arange(len(scores), device=scores.device)
        if before.tokens.shape[2] == 0:  # all samples fork from the prompt's one row
            parents = torch.zeros_like(parents)
            live = before.take(parents)
            rows = rows[:, None].expand(-1, self.branches).flatten()
            scores = scores[rows]
        filled = live.filled

        if self.is_greedy:
            drawn = scores.argmax(-1)
            is_possible = pick(scores, drawn) > -math.inf
        else:
            probabilities = scores.softmax(-1)
            drawn = draw(probabilities, to_device(self.rules.uniforms(*parents.shape)[filled].float(), scores.device))
            is_possible = pick(probabilities, drawn) >= 0  # A row with no token left is all NaN.
        found = torch.stack([drawn.float(), prediction.log_p[rows, drawn], is_possible.float()]).cpu().double()
        if found[1].isnan().any():
            raise FloatingPointError(NOT_FINITE)
        if not found[2].all():
            raise ValueError("A reply was left with no token to draw. Loosen the options that forbid tokens.")

        tokens = torch.full_like(parents, NO_TOKEN).masked_scatter(filled, found[0].long())
        log_probs = torch.zeros_like(live.log_probs).masked_scatter(filled, found[1])
        live = live.extend(tokens, live.log_weights, log_probs)
        ends = self.rules.ends(live, parents)
        ended = live._replace(log_weights=state.ended.log_weights.masked_fill(ends, 0))
        live = live.only(~ends)
        return GrowingSamples(live, ended, state.rows_run + before.filled.sum(1)), extension_of(before, parents, live)


# ---- lhts_hf.sampling.length ----

"""Length policies, and the cost per token, mu_T, by which the neutral one keeps the target from favouring stops."""

import numpy as np
import torch
from torch import Tensor


LENGTH_POLICIES = ("stepwise", "neutral", "exact")
COST_GRID = (0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 1.1, 1.25, 1.5)
CostTable = dict[str, list[float]]  # `temperatures`, and their `costs`


def choose_length_policy(config: LHTSConfig | None, asked_for: str | None, temperature: float = 1.0) -> str:
    """Choose the length policy of particles: the call's, else the config's, or stepwise if the config has no costs.

    A config's costs are those of p itself, so it has none for p at an ordinary `temperature` other than 1.
    """
    if config is None:
        return asked_for or "stepwise"
    policy = config.length_policy if asked_for is None else asked_for
    if policy not in LENGTH_POLICIES:
        raise ValueError(f"`length_policy` must be one of {', '.join(LENGTH_POLICIES)}, not {policy!r}.")
    has_costs = config.length_costs is not None and temperature == 1
    return "stepwise" if asked_for is None and policy == "neutral" and not has_costs else policy


def interpolate_costs(table: CostTable, temperatures: Tensor) -> Tensor:
    """Return mu_T for each T. What is interpolated is mu_T / (1 - 1/T), a mean Renyi entropy, since that is smooth."""
    grid = np.array(table["temperatures"])
    entropies = np.interp(temperatures.cpu().numpy(), grid, np.array(table["costs"]) / (1 - 1 / grid))
    return torch.from_numpy(entropies).to(temperatures) * (1 - 1 / temperatures)


def length_costs(config: LHTSConfig, temperatures: Tensor) -> Tensor:
    """Return mu_T for each T from the config's table. It is 0 under the exact policy, or if there is no table."""
    if config.length_policy == "exact" or config.length_costs is None:
        return torch.zeros_like(temperatures)
    return interpolate_costs(config.length_costs, temperatures)


def grid_around(temperatures: Tensor) -> list[float]:
    """Return the points of `COST_GRID` on either side of each temperature, between which its cost is interpolated."""
    above = np.searchsorted(COST_GRID, temperatures.cpu().numpy())
    return [COST_GRID[index] for index in np.unique(np.clip([above - 1, above], 0, len(COST_GRID) - 1))]


# ---- lhts_hf.sampling.repeats ----

"""Finding repeated n-grams, after which a step earns no bonus under `neutral_repeats`."""

import math

import torch
from torch import Tensor

_WORD_NGRAM = 2
_NGRAM_BITS = 24  # two tokens of the smallest vocabulary of words, which has 4,096


def ngram_size(vocabulary_size: int | None) -> int:
    """Return the default of `neutral_repeats`: the shortest n-gram whose repeat chance does not explain.

    Over four letters nearly every bigram is a repeat, so a guard that counted those would take every bonus away and
    leave myopic temperature. So n is the least that allows 2^24 different n-grams: 2 for tokens of words, 3 for bytes,
    6 for 27 letters and 12 for four. A vocabulary of unknown size is taken to hold words.
    """
    if vocabulary_size is None:
        return _WORD_NGRAM
    return max(_WORD_NGRAM, math.ceil(_NGRAM_BITS / math.log2(max(vocabulary_size, 2))))


def ends_in_repeat(ids: Tensor, n: int) -> Tensor:
    """Say whether each row's last n-gram occurred earlier in the row. Padding is -1, and n = 0 finds no repeats."""
    if not 0 < n < ids.shape[-1]:
        return torch.zeros(ids.shape[:-1], dtype=torch.bool, device=ids.device)
    grams = ids.unfold(-1, n, 1)
    last = grams[..., -1:, :]
    return ((grams[..., :-1, :] == last) & (last >= 0)).all(-1).any(-1)


def repeats_by_column(input_ids: Tensor, mask: Tensor, n: int) -> Tensor:
    """Say whether each token completes an n-gram that occurred earlier in its row, (rows, length) on the CPU."""
    if n == 0:
        return torch.zeros(input_ids.shape, dtype=torch.bool)
    ids = input_ids.masked_fill(mask == 0, -1).cpu()
    return torch.stack([ends_in_repeat(ids[:, : column + 1], n) for column in range(ids.shape[1])], 1)


# ---- lhts_hf.sampling.step_summary ----

"""The few numbers that a step of particles needs, taken from predictions that are as wide as the vocabulary.

This is the only part of a step that runs on the model's device. It waits for that device twice.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


_FORBIDDEN = -1000.0  # a log-probability below this is a ban, written with a large number in place of -inf


class Children(NamedTuple):
    """The token that each slot was extended by, and its log-probabilities. Each is (pools, slots)."""

    tokens: Tensor
    log_myopic: Tensor
    log_proposal: Tensor
    log_probs: Tensor


class Summary:
    """Holds what particles need of one prediction, on the CPU and arranged by slot. An empty slot has -inf throughout.

    Attributes:
        log_s: (pools, slots), the log of the sum of p^(1/T) over the vocabulary, where p is at the ordinary
            `temperature`.
        log_allowed: (pools, slots), the myopic probability of the tokens that are not forbidden.
        ends: the end tokens, which take no slot. At the last step every child ends, so there are none.
        end_myopic, end_log_probs: (pools, slots, ends), their log m and log p.
        log_scores: (pools, slots, likeliest + 1), the priority within its slot of each of the likeliest other tokens,
            and last that of all the rest together.
        tokens: (pools, slots, likeliest), the ids of those likeliest tokens.
    """

    def __init__(
        self, live: Pool, prediction: Prediction, rules: Rules, steered: bool, temperature: float | Tensor = 1.0
    ) -> None:
        self.is_last = live.tokens.shape[2] + 1 >= rules.max_new_tokens
        self._rows = live.rows
        log_p = at_temperature(rules.penalized(live, prediction.log_p), live, temperature)
        log_myopic, log_s = temper(log_p, prediction.temperatures)
        log_proposal = log_myopic
        if steered:
            log_proposal = at_temperature(rules.penalized(live, prediction.log_q), live, temperature)
        log_allowed = torch.zeros_like(log_s)
        if rules.process is not None:
            log_proposal = rules.process(live, log_proposal).float().log_softmax(-1)
            forbidden = ~(log_proposal > _FORBIDDEN)  # this covers a row with no token left, which is all NaN
            log_myopic = log_myopic.masked_fill(forbidden, -math.inf)
            log_allowed = log_myopic.logsumexp(-1)
            log_proposal = (log_proposal + log_allowed[:, None]).masked_fill_(forbidden, -math.inf)
        if self.is_last:  # with nothing left to look ahead to, the weights are the best priorities
            log_proposal = log_myopic
        self._tables = (log_myopic, log_proposal, prediction.log_p)

        self.ends = [] if self.is_last else _known(rules.end_token_ids, log_myopic.shape[1])
        end_ids = to_device(torch.tensor(self.ends, dtype=torch.long), log_myopic.device)
        parts = [log_s[:, None], log_allowed[:, None], log_myopic[:, end_ids], prediction.log_p[:, end_ids]]
        self._candidates = find_candidates(log_proposal.index_fill_(1, end_ids, -math.inf), live.filled.shape[1])
        parts += [self._candidates.log_scores, self._candidates.tokens.float()]
        by_slot = torch.cat(parts, 1).cpu().double()[self._rows].masked_fill(~live.filled[..., None], -math.inf)
        *_, self.end_myopic, self.end_log_probs, self.log_scores, tokens = by_slot.split([p.shape[1] for p in parts], 2)
        self.tokens = tokens.clamp(min=0).long()
        self.log_s = by_slot[..., 0]
        self.log_allowed = by_slot[..., 1]
        if self.log_s.isnan().any():
            raise FloatingPointError(NOT_FINITE)

    def children(self, choice: Survivors) -> Children:
        """Look up the tokens that `choice` stands for."""
        rows = self._rows.gather(1, choice.parents)[choice.filled]
        tokens = chosen_tokens(self._candidates, choice, rows)
        found = [table[to_device(rows, tokens.device), tokens] for table in self._tables]
        values = torch.zeros(4, *choice.filled.shape, dtype=torch.float64)
        values[:, choice.filled] = torch.stack([tokens.float(), *found]).cpu().double()
        return Children(values[0].long(), *values[1:])


def at_temperature(log_probs: Tensor, live: Pool, temperature: float | Tensor) -> Tensor:
    """Apply an ordinary temperature to the running rows. It is one number, or one for each pool."""
    temperatures = torch.as_tensor(temperature, dtype=torch.float32)
    if (temperatures == 1).all():
        return log_probs
    by_row = temperatures.reshape(-1, 1).expand_as(live.filled)[live.filled]
    return (log_probs / to_device(by_row, log_probs.device)[:, None]).log_softmax(-1)


def _known(tokens: Sequence[int], vocabulary_size: int) -> list[int]:
    return [token for token in dict.fromkeys(tokens) if 0 <= token < vocabulary_size]


# ---- lhts_hf.sampling.particles ----

"""Distinct particles: the method of decoding that samples p^(1/T) with no training. See docs/method.md."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


FLOOR = 0.04  # a particle with less than this share of an even split may be dropped
TWIST_DECAY = 0.5  # how much of what q_T thought of a particle's earlier tokens counts at the next step
MAX_DELAY = 16  # tokens by which a stream may lag


class Particles(NamedTuple):
    """The state of all pools."""

    prompts: Tensor  # (pools, length), with NO_TOKEN for padding
    live: Pool
    ended: Pool
    twists: Tensor  # (pools, slots): the log of the factor between a live particle's priority and its weight
    plain_steps: Tensor  # (pools, slots, 2): the sum of log S, and the count, over steps that follow no repeat
    log_alive: Tensor  # (pools,): under the stepwise policy, the share of the target that has not ended
    log_normalizer: Tensor  # (pools,): under the stepwise policy, the sum of its costs so far
    rows_run: Tensor  # (pools,): the predictions made so far
    first_stop: Pool  # with a reward: the outputs with which the stepwise policy would have stopped without it


@dataclass
class DistinctParticles:
    """Chooses among all (particle, next token) pairs without replacement, so that no prefix is run twice.

    With a reward, the weight of a live particle leaves the reward out, and its priority includes it. A particle's
    weight is multiplied by exp(reward) once, when it ends. So the reward of an unfinished text only steers.

    Args:
        branches: K, the number of slots in a pool.
        rules: when a reply ends, which tokens it may have, and any reward.
        neutral_repeats: a step that follows a repeated n-gram of this size earns no bonus. 0 switches that off.
        steered: whether the prediction's `log_q` is a trained q_T, which then sets the priorities.
        run_on: under the stepwise policy, keep every ended output with its share, as a vote needs. Otherwise whether
            to stop is drawn as soon as outputs end.
        temperature: an ordinary temperature, one for all pools or one for each. It is applied to every prediction of p
            first, and the target is the result to the power 1/T. The pools' `log_probs` stay those of p itself.
    """

    branches: int
    rules: Rules
    neutral_repeats: int = 0
    steered: bool = False
    run_on: bool = False
    temperature: float | Tensor = 1.0

    def init(self, prompts: Prompts) -> Particles:
        pools = len(prompts.input_ids)
        zeros = torch.zeros(pools, dtype=torch.float64)
        return Particles(
            prompts=prompts.input_ids.masked_fill(prompts.attention_mask == 0, NO_TOKEN),
            live=Pool.root(pools, self.branches),
            ended=Pool.empty(pools, self.branches),
            twists=zeros.new_zeros(pools, self.branches),
            plain_steps=zeros.new_zeros(pools, self.branches, 2),
            log_alive=zeros,
            log_normalizer=zeros,
            rows_run=zeros.long(),
            first_stop=Pool.empty(pools, self.branches),
        )

    def step(self, state: Particles, prediction: Prediction) -> tuple[Particles, Extension]:
        summary = Summary(state.live, prediction, self.rules, self.steered, self.temperature)
        after, parents = self.advance(state, summary, self.rules.uniforms(len(state.prompts), 6))
        return after, extension_of(state.live, parents, after.live)

    def advance(self, state: Particles, summary: Summary, uniforms: Tensor) -> tuple[Particles, Tensor]:
        """Take one step with the given random numbers. Return the new state, and each new slot's parent slot."""
        steering = self.rules.steering
        inherited = None if steering is None else steering.begin_step(state.live)
        state = state._replace(rows_run=state.rows_run + state.live.filled.sum(1))
        state = self._reweight(state, summary)
        state = self._end_by_token(state, summary, uniforms[:, 0:2])

        log_parents = state.live.log_weights if summary.is_last else state.live.log_weights + state.twists
        log_parents = log_parents[..., None].expand_as(summary.log_scores)
        log_ended = state.ended.log_total
        if steering is not None and inherited is not None:
            log_parents = log_parents + self._reward_priorities(steering, summary, log_parents, inherited)
            log_ended = self._rival_weight(steering, state, inherited)
        choice = self._choose(log_parents + summary.log_scores, log_ended, summary.is_last, uniforms[:, 2])
        state = self._extend(state, summary, choice, log_parents)

        state = self._end_by_rule(state, choice.parents, uniforms[:, 3:5])
        if self.rules.streams:
            state = self._bound_delay(state, uniforms[:, 5])
        if steering is not None and self._draws_stop:
            state = self._keep_first_stop(steering, state)
        return state, choice.parents

    @property
    def _draws_stop(self) -> bool:
        """Whether a pool draws, as soon as outputs end, if it should stop with them."""
        return self.rules.length_costs is None and not self.run_on

    @property
    def _stops_at_once(self) -> bool:
        """A reward may prefer a later output, so with one the pool goes on past the stop that it has drawn."""
        return self._draws_stop and self.rules.steering is None

    def _log_floor(self, log_live: Tensor, log_ended: Tensor) -> Tensor:
        return torch.logaddexp(log_live, log_ended) + math.log(FLOOR / self.branches)

    def _reward_priorities(
        self, steering: Steering, summary: Summary, log_parents: Tensor, inherited: Tensor
    ) -> Tensor:
        """Return what the reward adds to each candidate's log priority. The tail inherits its parent's reward."""
        scores = (log_parents + summary.log_scores)[..., :-1].flatten(1)
        margin = math.log(self.branches / FLOOR)
        named = steering.check_best(scores, summary.tokens.flatten(1), inherited, self.branches, margin).log_factors
        return torch.cat([named.view_as(summary.tokens), inherited[..., None]], 2)

    def _rival_weight(self, steering: Steering, state: Particles, inherited: Tensor) -> Tensor:
        """Return the log weight of the ended outputs, as the floor should count it against the live particles.

        A live particle may yet earn the highest reward that an output has earned, so that lead does not count. A pool
        that would have had no ended output without the reward counts none, and so keeps the same particles.
        """
        lead = steering.highest - inherited.masked_fill(~state.live.filled, -math.inf).amax(1)
        log_ended = state.ended.log_total - lead.nan_to_num(0, 0, 0).clamp(min=0)
        if self._draws_stop:
            return log_ended.masked_fill(~steering.has_acted & ~state.first_stop.filled.any(1), -math.inf)
        return log_ended

    def _keep_first_stop(self, steering: Steering, state: Particles) -> Particles:
        """Give a finished pool the outputs that it would have had without the reward, if all its rewards were 0.

        Either set of outputs is then a sample of the same target, and this one keeps the reply of a seed.
        """
        is_unmoved = ~state.live.filled.any(1) & ~steering.has_acted & state.first_stop.filled.any(1)
        if not is_unmoved.any():
            return state
        slots = torch.arange(self.branches) + self.branches * is_unmoved[:, None]
        return state._replace(ended=state.ended.join(state.first_stop).take(slots))

    def _reweight(self, state: Particles, summary: Summary) -> Particles:
        """Multiply each live weight by S and by the length cost, so that a child's weight is that times m(token)."""
        live = state.live
        costs = self.rules.length_costs
        log_s = summary.log_s.masked_fill(~live.filled, 0)
        plain_steps = state.plain_steps
        if self.neutral_repeats:
            ids = torch.cat([state.prompts[:, None].expand(-1, self.branches, -1), live.tokens], 2)
            repeated = ends_in_repeat(ids, self.neutral_repeats)
            usual = plain_steps[..., 0] / plain_steps[..., 1] if costs is None else costs[:, None]
            plain_steps = plain_steps + torch.stack([log_s, torch.ones_like(log_s)], 2) * ~repeated[..., None]
            log_s = torch.where(repeated, torch.fmin(log_s, usual), log_s)  # with no plain step yet, `usual` is NaN
        log_weights = live.log_weights + log_s
        log_normalizer = state.log_normalizer
        if costs is None:  # the stepwise cost: the children together weigh the share of the target that has not ended
            log_alive = state.log_alive
            if self.rules.steering is not None:  # the share of rejected particles is gone, and is not handed on
                log_alive = torch.where(self.rules.steering.has_acted, live.log_total, log_alive)
            costs = ((log_weights + summary.log_allowed).logsumexp(1) - log_alive).nan_to_num(0, 0, 0)
            log_normalizer = log_normalizer + costs
        live = live._replace(log_weights=log_weights - costs[:, None])
        return state._replace(live=live, plain_steps=plain_steps, log_normalizer=log_normalizer)

    def _choose(self, log_priorities: Tensor, log_ended: Tensor, is_last: bool, uniforms: Tensor) -> Survivors:
        """Keep each child with the chance min(1, priority / threshold). The last step has no floor, as no row runs."""
        log_floor = self._log_floor(log_priorities.logsumexp((1, 2)), log_ended)
        return choose_children(log_priorities, log_floor - (math.inf if is_last else 0), uniforms)

    def _extend(self, state: Particles, summary: Summary, choice: Survivors, log_parents: Tensor) -> Particles:
        """Put the chosen children in the slots, each with its weight divided by its chance of being chosen."""
        children = summary.children(choice)
        parents = state.live.take(choice.parents)
        pools = torch.arange(len(log_parents))[:, None]
        log_priorities = log_parents[pools, choice.parents, choice.ranks] + children.log_proposal
        log_kept = log_chances(log_priorities, choice.log_threshold)
        if self.rules.steering is not None:  # behind rejected tokens, a token of the tail may be drawn several times
            is_in_tail = choice.ranks == summary.tokens.shape[2]
            log_kept = torch.where(is_in_tail, log_priorities - choice.log_threshold, log_kept)
        log_weights = (parents.log_weights + children.log_myopic - log_kept).masked_fill(~choice.filled, -math.inf)
        twists = TWIST_DECAY * (state.twists.gather(1, choice.parents) + children.log_proposal - children.log_myopic)
        return state._replace(
            live=parents.extend(children.tokens, log_weights, children.log_probs),
            twists=twists if self.steered else state.twists,
            plain_steps=state.plain_steps[pools, choice.parents],
        )

    def _end_by_token(self, state: Particles, summary: Summary, uniforms: Tensor) -> Particles:
        """Retire each live particle's children that are end tokens."""
        if not summary.ends:
            return state
        live = state.live
        pools = len(state.prompts)
        slots = torch.arange(self.branches).repeat_interleave(len(summary.ends)).expand(pools, -1)
        parents = live.take(slots)
        tokens = torch.tensor(summary.ends).repeat(pools, self.branches)
        log_weights = parents.log_weights + summary.end_myopic.flatten(1)
        finished = parents.extend(tokens, log_weights, summary.end_log_probs.flatten(1))
        log_whole = (live.log_weights + summary.log_allowed).logsumexp(1)
        return self._retire(state, finished, self._rewarded(finished, slots), log_whole, uniforms)

    def _end_by_rule(self, state: Particles, parents: Tensor, uniforms: Tensor) -> Particles:
        """Retire the chosen children that reached the length limit or a stop string, and drop the rejected ones."""
        live = state.live
        stopped = self.rules.ends(live, parents)
        rewarded = self._rewarded(live, parents)
        if stopped.any():
            state = state._replace(live=live.only(~stopped))
            state = self._retire(state, live.only(stopped), rewarded.only(stopped), live.log_total, uniforms)
        if self.rules.steering is None:
            return state
        has_nothing_else = rewarded.all_rejected & state.ended.all_rejected
        return state._replace(live=state.live.only(rewarded.accepted | has_nothing_else[:, None]))

    def _rewarded(self, children: Pool, parents: Tensor) -> Pool:
        """Multiply the weight of each child of this step by the exponential of its reward."""
        if self.rules.steering is None:
            return children
        checked = self.rules.steering.check(children.filled, parents, children.tokens[..., -1])
        return children._replace(log_weights=children.log_weights + checked.log_factors)

    def _retire(
        self, state: Particles, finished: Pool, rewarded: Pool, log_whole: Tensor, uniforms: Tensor
    ) -> Particles:
        """Take in outputs that have just ended, which `finished` holds without their rewards and `rewarded` with them.

        `log_whole` is the weight of `finished` together with that of all particles that go on.
        """
        share = (finished.log_total - log_whole).exp().nan_to_num(0).clamp(max=1)
        state = state._replace(log_alive=state.log_alive + torch.log1p(-share))
        stops = (uniforms[:, 0] < share)[:, None]
        if self._stops_at_once:
            state = state._replace(live=state.live.only(~stops))
            if not stops.any():
                return state
            return state._replace(ended=self._thin(state.ended, finished.only(stops), log_whole, uniforms[:, 1]))

        goes_on = share < 1
        if self.rules.steering is not None:  # a share that is lost in rounding may be all that the reward accepts
            goes_on |= self.rules.steering.has_acted
        if self._draws_stop and (stops := stops & ~state.first_stop.filled.any(1, keepdim=True)).any():
            first_stop = self._thin(state.first_stop, finished.only(stops), log_whole, uniforms[:, 1])
            state = state._replace(first_stop=first_stop)
        ended = self._thin(state.ended, rewarded, log_whole, uniforms[:, 1])
        return state._replace(live=state.live.only(goes_on[:, None]), ended=ended)

    def _thin(self, ended: Pool, finished: Pool, log_live: Tensor, uniforms: Tensor) -> Pool:
        """Cut the ended outputs back to K. In a stream light ones go too, as they would hold up agreement."""
        has_floor = self.rules.streams and not self._stops_at_once
        log_floor = self._log_floor(log_live, ended.log_total) if has_floor else None
        return ended.join(finished).thinned(self.branches, uniforms, log_floor)

    def _bound_delay(self, state: Particles, uniforms: Tensor) -> Particles:
        """If the particles still disagree `MAX_DELAY` tokens back, draw one branch and give it the whole weight."""
        everything = state.live.join(state.ended)
        due = state.live.tokens.shape[2] - MAX_DELAY
        if not everything.filled.any(1).all() or everything.agreed_steps().min() >= due:
            return state
        live, ended = everything.committed(due, uniforms).split(self.branches, 1)
        return state._replace(
            live=state.live._replace(log_weights=live),
            ended=state.ended._replace(log_weights=ended),
            log_alive=state.log_alive if self._stops_at_once else live.logsumexp(1),
        )

    def result(self, state: Particles) -> tuple[Pool, Pool, Tensor]:
        """Return the ended outputs with normalised weights, one of them drawn by weight, and the log normaliser."""
        pool = state.ended.normalized()
        log_normalizer = state.log_normalizer if self.rules.length_costs is None else state.ended.log_total
        return pool, pool.draw(self.rules.uniforms(len(state.prompts), 1)[:, 0]), log_normalizer


# ---- lhts_hf.sampling.search ----

"""The search: a narrow beam that reads on past the first reply to end, and pays only for new tokens.

A draft's rank is its log p, less a penalty for each token that completes a long n-gram that the reply already has.
Its worth is its rank, plus a bonus for each token that completes a short n-gram found neither in the prompt nor earlier
in the reply. Rank decides which drafts go on, and worth decides which ended reply is returned. See docs/search.md.
A user's reward, times T, is part of the rank.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


DEFAULT_LENGTH_BONUS = 0.3
REPEAT_PENALTY = 0.5  # nats of rank for each token that repeats a long n-gram
PATIENCE = 8  # how many more bonuses a draft may hope for, when it is compared with the best ended reply
_CHARACTER_VOCABULARY = 512  # a vocabulary up to this size holds characters or bytes
_LETTERS = 27


def ngram_sizes(vocabulary_size: int) -> tuple[int, int]:
    """Return the lengths of the n-grams by which a token counts as new, and as a repeat.

    They are 2 and 4 for tokens of words, and longer for a smaller vocabulary, in which short n-grams repeat by chance.
    Text in bytes says no more a token than text in letters, so both get 6 and 12.
    """
    if vocabulary_size <= _CHARACTER_VOCABULARY:
        vocabulary_size = min(vocabulary_size, _LETTERS)
    short = ngram_size(vocabulary_size)
    return short, 2 * short


class NGrams(NamedTuple):
    """The n-grams of a growing sequence. It is never changed, so drafts share it with those that fork from them.

    The tables map n - 1 tokens to the tokens that have followed them, and a later table overrides an earlier one.
    Tables are merged as the digits of a binary counter carry, so there are only log(length) of them, and adding a
    token does not copy all that came before it.
    """

    n: int
    context: tuple[int, ...] = ()  # the last n - 1 tokens
    tables: tuple[Mapping[tuple[int, ...], frozenset[int]], ...] = ()

    def followers(self) -> frozenset[int]:
        """Return the next tokens that would complete an n-gram that the sequence already has."""
        return next((table[self.context] for table in reversed(self.tables) if self.context in table), frozenset())

    def extended(self, token: int) -> "NGrams":
        if len(self.context) < self.n - 1:
            return self._replace(context=(*self.context, token))
        tables = list(self.tables)
        if token not in (followers := self.followers()):
            newest = {self.context: followers | {token}}
            while tables and len(tables[-1]) <= len(newest):
                newest = {**tables.pop(), **newest}
            tables.append(newest)
        return NGrams(self.n, (*self.context[1:], token), tuple(tables))


class History(NamedTuple):
    """What the search remembers of one draft's text."""

    in_prompt: frozenset[tuple[int, ...]]  # the prompt's short n-grams
    short: NGrams  # of the reply alone
    long: NGrams
    new_tokens: int = 0

    @classmethod
    def of_prompt(cls, prompt: Sequence[int], short: int, long: int) -> "History":
        in_prompt = frozenset(zip(*(prompt[start:] for start in range(short)), strict=False))
        return cls(in_prompt, NGrams(short), NGrams(long))

    def is_new(self, token: int) -> bool:
        """Say whether `token` earns the bonus. A token that comes too early to complete a short n-gram earns it."""
        return (*self.short.context, token) not in self.in_prompt and token not in self.short.followers()

    def extended(self, token: int) -> "History":
        new_tokens = self.new_tokens + self.is_new(token)
        return History(self.in_prompt, self.short.extended(token), self.long.extended(token), new_tokens)


class Drafts(NamedTuple):
    """The state of the search, for all prompts."""

    live: Pool  # best first, weighted by rank
    ended: Pool  # best first, weighted by worth
    rows_run: Tensor
    prompts: Prompts
    histories: Sequence[History] = ()  # one for each running row, from the first step on


@dataclass
class Search:
    """Keeps the `branches` drafts of best rank that are within T * log(branches / FLOOR) nats of the leader.

    So T sets the cost, and the batch shrinks to one row where the model is sure.
    """

    branches: int
    rules: Rules
    length_bonus: float = DEFAULT_LENGTH_BONUS

    def init(self, prompts: Prompts) -> Drafts:
        count = len(prompts.input_ids)
        rows_run = torch.zeros(count, dtype=torch.long)
        return Drafts(Pool.root(count, self.branches), Pool.empty(count, self.branches), rows_run, prompts)

    def step(self, state: Drafts, prediction: Prediction) -> tuple[Drafts, Extension]:
        before = state.live
        sizes = ngram_sizes(prediction.log_p.shape[1])
        histories = state.histories or [History.of_prompt(tokens, *sizes) for tokens, _ in state.prompts.unpadded()]
        ranks, tokens, log_probs = self._candidates(before, histories, prediction.log_p)

        temperatures = state.prompts.temperatures.double()[:, None]
        margins = temperatures * math.log(self.branches / FLOOR)
        ended = state.ended
        if steering := self.rules.steering:
            candidates = (ranks, tokens, log_probs)
            ranks, refused = steering.rerank(before, candidates, self._wanted, temperatures, 2 * margins)
            ended = ended.join(refused)
        places = ranks.argsort(dim=1, descending=True, stable=True)[:, : self._wanted]
        parents = places // (ranks.shape[1] // self.branches)
        children = before.take(parents).extend(*(table.gather(1, places) for table in (tokens, ranks, log_probs)))

        behind = children.log_weights[:, :1] - children.log_weights
        children = children.only(behind <= 2 * margins)
        rows = before.rows.gather(1, parents)
        worths = children.log_weights + self.length_bonus * _new_tokens(children, rows, histories)

        ends = self._ends(children, parents)
        in_beam = torch.arange(ends.shape[1]) < self.branches
        finished = children._replace(log_weights=worths).only(ends & in_beam & children.accepted)
        ended = ended.join(finished).best(self.branches)

        drafts = children.only(~ends & (behind <= margins))
        kept = drafts.log_weights.argsort(dim=1, descending=True, stable=True)[:, : self.branches]
        worths = worths.gather(1, kept)
        live = drafts.take(kept).only(worths + PATIENCE * self.length_bonus > ended.log_weights[:, :1])
        if live.tokens.shape[2] >= self.rules.max_new_tokens:  # cut-off replies count only if none has ended
            cut_off = live._replace(log_weights=worths).only(live.accepted & ~ended.accepted[:, :1])
            ended = ended.join(cut_off).best(self.branches)
            live = live.only(torch.tensor(False))

        extension = extension_of(before, parents.gather(1, kept), live)
        steps = zip(extension.parents.tolist(), extension.tokens.tolist(), strict=True)
        histories = [histories[row].extended(token) for row, token in steps]
        return Drafts(live, ended, state.rows_run + before.filled.sum(1), state.prompts, histories), extension

    @property
    def _wanted(self) -> int:
        """A step looks at this many candidates, which fill the slots even if every draft's end tokens lead."""
        return max(2, 1 + len(self.rules.end_token_ids)) * self.branches

    def _candidates(self, live: Pool, histories: Sequence[History], log_p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ranks, tokens and log p of each draft's best next tokens, each (pools, slots * width)."""
        scores = self.rules.scores(live, log_p)
        if repeats := [(row, token) for row, history in enumerate(histories) for token in history.long.followers()]:
            places = tuple(to_device(torch.tensor(repeats).T, scores.device))
            scores = scores.index_put(places, scores[places] - REPEAT_PENALTY)
        width = min(self._wanted + (SPARE_CANDIDATES if self.rules.steering else 0), scores.shape[1])
        top = scores.topk(width)
        found = torch.stack([top.values, top.indices.float(), log_p.gather(1, top.indices)]).cpu().double()
        if found[2].isnan().any():
            raise FloatingPointError(NOT_FINITE)
        scores, tokens, log_probs = (table.flatten(1) for table in found[:, live.rows])
        scores = scores.masked_fill(scores.isnan(), -math.inf)  # normalising a row with no token left gives NaN
        return live.log_weights.repeat_interleave(width, 1) + scores, tokens.long(), log_probs

    def _ends(self, children: Pool, parents: Tensor) -> Tensor:
        """Say which children end by an end token or a stop string. Unlike `Rules.ends`, this ignores the length."""
        ends = is_end(children.tokens[..., -1], self.rules.end_token_ids)
        if self.rules.should_stop is not None:
            ends |= self.rules.should_stop(children, parents)
        return ends & children.filled

    def result(self, state: Drafts) -> tuple[Pool, Pool, None]:
        """Return the ended replies, weighted by the softmax of their worth, and the best one. There is no log Z."""
        pool = state.ended.normalized()
        return pool, pool.best(1), None


def _new_tokens(children: Pool, rows: Tensor, histories: Sequence[History]) -> Tensor:
    """Count the new tokens of each child, (pools, slots). `rows` holds the running row of each one's parent."""
    filled = children.filled
    steps = zip(rows[filled].tolist(), children.tokens[..., -1][filled].tolist(), strict=True)
    counts = [histories[row].new_tokens + histories[row].is_new(token) for row, token in steps]
    return torch.zeros_like(children.log_weights).masked_scatter(filled, torch.tensor(counts, dtype=torch.float64))


# ---- lhts_hf.sampling.params ----

"""The settings of decoding, the table of samplers, and the rule that chooses a call's sampler and T.

`SamplingParams` holds what a caller asked for. Its method `resolved` is that rule, which docs/generation.md gives as a
table, and every interface decodes with the `ResolvedParams` that it returns.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from transformers import GenerationConfig


DEFAULT_PARTICLES = 4
DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings with which `LLM` writes a reply. A setting that is left as None follows the sampler and the model.

    Args:
        sampler: One of "greedy", "myopic", "vote", "likeliest", "beam", "particles", "search" and "particle_vote",
            which run the base model, or "model", "model_greedy" and "model_particles", which run a trained checkpoint.
            By default, the model and the other settings choose the sampler.
        long_horizon_temperature: The T of the target p^(1/T). On an untrained model, a T other than 1 runs particles.
        temperature: The ordinary, myopic temperature. Particles apply it to p before T. At 0, sampling becomes greedy
            decoding, and particles become the search.
        num_particles: K, which is the number of particles, of beams, or of samples in a vote. The default is 4 for a
            sampler that takes K, and 0 switches particles off.
        length_policy: How particles weigh replies of different lengths: "stepwise", "neutral" or "exact". The default
            is the checkpoint's own policy, and "stepwise" on an untrained model.
        neutral_repeats: Particles get no bonus for what follows a repeated n-gram of this size, which keeps loops
            down. The default is 2 for tokens of words, more for a small alphabet, and 0 under the exact policy.
        length_bonus: The nats that the search adds to a reply's worth for each new token. The default is 0.3.
        top_k: Only this many of the likeliest tokens are allowed at each step. 0 allows all.
        top_p: Only the likeliest tokens that hold this much of the probability are allowed at each step.
        min_p: A token is ruled out if it has less than this share of the likeliest token's probability.
        max_new_tokens: A reply is cut off at this many tokens.
        stop: Texts that end a reply. They are left out of it.
        seed: With a seed, a prompt gets the same reply in any batch and any command, up to rounding.
        marker: The rule by which a vote reads a reply's answer, as in `evaluate_task`.
        answer_pattern: A regular expression. A vote reads only its last match, or that match's group.
        json_schema: Replies are JSON that fits this schema, which is a dict, its JSON text or a pydantic class.
        frequency_penalty: A token loses this many nats for each time that the reply already has it.
        presence_penalty: A token loses this many nats if the reply already has it.
        repetition_penalty: This multiplies the log-probability of every token that the prompt or the reply has.
        logit_bias: Maps token ids to numbers that are added to their log-probabilities. The bias and the three
            penalties change the model, and so they change the target of particles too.
        ignore_eos: Whether to go on past end tokens, as load tests want.
        logprobs: If set, each token of a reply gets its log-probability, and this many of its likeliest alternatives.
        reward: A function `reward(text, finished, row)`, or its name as "file.py:name". It returns a log weight, and
            `-math.inf` rejects the text. `row` is the prompt's record without its answers, and can be left out. The
            target is multiplied by exp(reward) of the finished reply. On unfinished text, the value only steers.

    Example:
        >>> from lhts_hf import SamplingParams
        >>> params = SamplingParams(long_horizon_temperature=0.5, max_new_tokens=64)
        >>> params.resolved().label
        '4 particles at T = 0.5'
    """

    sampler: str | None = None
    long_horizon_temperature: float | None = None
    temperature: float = 1.0
    num_particles: int | None = None
    length_policy: str | None = None
    neutral_repeats: int | None = None
    length_bonus: float | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    stop: Sequence[str] = ()
    seed: int | None = None
    marker: str | Callable[..., object] | None = None
    answer_pattern: str | None = None
    json_schema: Mapping[str, Any] | str | type | None = None  # kept as text
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | Sequence[tuple[int, float]] = ()  # kept as pairs
    ignore_eos: bool = False
    logprobs: int | None = None
    reward: str | Callable[..., float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        for name, choices in (("sampler", tuple(SAMPLERS)), ("length_policy", LENGTH_POLICIES)):
            if getattr(self, name) not in (None, *choices):
                raise ValueError(f"`{name}` must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        if self.long_horizon_temperature is not None:
            self._check_temperature("long_horizon_temperature", allow_zero=False)
            self._check_sampler_takes_temperature()
        self._check_temperature("temperature", allow_zero=True)
        for name in ("num_particles", "neutral_repeats", "seed", "logprobs"):
            if getattr(self, name) is not None:
                self._check_whole(name, least=0)
        self._check_whole("top_k", least=0)
        self._check_whole("max_new_tokens", least=1)
        for name in ("top_p", "min_p"):
            if not isinstance(getattr(self, name), Real) or not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"`{name}` must be from 0 to 1, not {getattr(self, name)!r}.")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"`stop` must hold texts that are not empty, not {self.stop!r}.")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ValueError(f"`answer_pattern` is not a valid regular expression: {error}.") from None
        check_repeats(self.length_policy, self.neutral_repeats or 0)
        if self.length_bonus is not None and not (_is_finite(self.length_bonus) and self.length_bonus >= 0):
            raise ValueError(f"`length_bonus` must be a number of at least 0, not {self.length_bonus!r}.")
        self._check_penalties()
        if not (self.reward is None or isinstance(self.reward, str) or callable(self.reward)):
            raise ValueError(f'`reward` must be a function, or name one as "file.py:name", not {self.reward!r}.')
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
            if self.ignore_eos:
                raise ValueError("`ignore_eos` would leave a reply no way to end after its JSON. Remove it.")

    def _check_sampler_takes_temperature(self) -> None:
        if self.sampler is not None and not takes_temperature(self.sampler) and self.long_horizon_temperature != 1:
            raise ValueError(
                f"The sampler {self.sampler!r} takes no `long_horizon_temperature`. Remove one of the two, or set "
                "`temperature` for ordinary temperature."
            )

    def _check_penalties(self) -> None:
        for name in ("frequency_penalty", "presence_penalty", "repetition_penalty"):
            if not _is_finite(getattr(self, name)):
                raise ValueError(f"`{name}` must be a number, not {getattr(self, name)!r}.")
        if self.repetition_penalty <= 0:
            raise ValueError(f"`repetition_penalty` must be above 0, not {self.repetition_penalty}. 1 is none.")
        pairs = dict(self.logit_bias or ()).items()
        if not all(isinstance(token, Integral) and int(token) >= 0 and _is_finite(bias) for token, bias in pairs):
            raise ValueError("`logit_bias` must map token ids to finite numbers, such as {13: -100}.")
        object.__setattr__(self, "logit_bias", tuple(sorted((int(token), float(bias)) for token, bias in pairs)))

    def _check_temperature(self, name: str, allow_zero: bool) -> None:
        value = getattr(self, name)
        if not isinstance(value, Real):
            raise ValueError(f"`{name}` must be one number, not {value!r}. For one a prompt, give a list of params.")
        as_temperatures(value, name, allow_zero=allow_zero)  # type: ignore[arg-type]

    def _check_whole(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")

    def resolved(
        self,
        config: LHTSConfig | None = None,
        defaults: Mapping[str, Any] | None = None,
        vocabulary_size: int | None = None,
    ) -> "ResolvedParams":
        """Choose the sampler and T that these settings decode with on one model, and fill in every default.

        A setting that the sampler ignores gets its neutral value.

        Args:
            config: the model's config. None stands for any model that is not trained.
            defaults: the model's generation config, as a mapping. The call's own settings come before it.
            vocabulary_size: the model's number of tokens, if there is no config to read it from.
        """
        stored = {name: value for name, value in (defaults or {}).items() if value is not None}

        def given(name: str, default: Any = None) -> Any:
            return stored.get(name, default) if getattr(self, name) is None else getattr(self, name)

        size = given("num_particles")
        name = self.sampler or self._choose_sampler(config, size, given("long_horizon_temperature", 1))
        if self.temperature == 0:
            name = SAMPLERS[name].at_zero or name
        sampler = SAMPLERS[name]
        _check_model(name, config)

        long_horizon = self.long_horizon_temperature
        temperature = 0.0 if sampler.is_deterministic else self.temperature
        if sampler.long_horizon is None:  # only "myopic" can have been given a T, which is an ordinary one to it
            temperature *= long_horizon or 1
            long_horizon = 1.0
        elif self.sampler is None or sampler.reads != "base":
            long_horizon = given("long_horizon_temperature")

        policy = repeats = None
        if sampler.has_particles:
            policy = choose_length_policy(config, given("length_policy"), temperature)
            if vocabulary_size is None and config is not None:
                vocabulary_size = config.text_config.get_text_config().vocab_size
            repeats = self.neutral_repeats or 0
            if policy != "exact":
                repeats = given("neutral_repeats", ngram_size(vocabulary_size))
        chosen: dict[str, Any] = {
            "sampler": name,
            "long_horizon_temperature": float(long_horizon or sampler.default_long_horizon(config)),
            "temperature": round(float(temperature), 12),
            "num_particles": int(size or DEFAULT_PARTICLES) if sampler.is_wide else 0,
            "length_policy": policy,
            "neutral_repeats": repeats,
            "length_bonus": float(given("length_bonus", DEFAULT_LENGTH_BONUS)) if name == "search" else None,
        }
        return ResolvedParams(**vars(self) | chosen)

    def _choose_sampler(self, config: LHTSConfig | None, num_particles: int | None, long_horizon: float) -> str:
        """Choose the sampler of a call that names none. The two numbers are the call's own, or else the model's."""
        if has_learned(config):
            return "model_particles" if num_particles else "model"
        if num_particles or (num_particles is None and long_horizon != 1):
            return "particles"
        if self.long_horizon_temperature not in (None, 1):
            raise ValueError(
                "This model is not trained, so only particles can give it a `long_horizon_temperature`, and "
                "`num_particles=0` switches them off. Remove one of the two, or set `temperature` for ordinary "
                "temperature."
            )
        return "myopic"


@dataclass(frozen=True, kw_only=True)
class ResolvedParams(SamplingParams):
    """The settings that a call decodes with, as `SamplingParams.resolved` returns them.

    T is 1 and `num_particles` is 0 for a sampler that has none. `length_policy` and `neutral_repeats` are None unless
    the sampler has particles, and `length_bonus` is None unless it is the search.
    """

    sampler: str
    long_horizon_temperature: float
    num_particles: int

    @property
    def kind(self) -> "Sampler":
        """The sampler's entry in `SAMPLERS`."""
        return SAMPLERS[self.sampler]

    @property
    def branches(self) -> int:
        """The most rows that one reply takes at once."""
        return self.num_particles or 1

    @property
    def label(self) -> str:
        """These settings in words, such as "4 particles at T = 0.25"."""
        label = self.kind.label.format(T=self.long_horizon_temperature, t=self.temperature, K=self.num_particles)
        if self.length_bonus not in (None, DEFAULT_LENGTH_BONUS):
            label += f", length bonus {self.length_bonus:g}"
        return label

    def resolved(
        self,
        config: LHTSConfig | None = None,
        defaults: Mapping[str, Any] | None = None,
        vocabulary_size: int | None = None,
    ) -> "ResolvedParams":
        """Nothing is left to choose, so this only checks that the model can run the sampler."""
        _check_model(self.sampler, config)
        return self

    def method(self, rules: Rules) -> Method[Any]:
        """Return the method that decodes with these settings. Its state is a `PoolState`."""
        return self.kind.method(self, rules)


def has_learned(config: LHTSConfig | None) -> bool:
    """Say whether training has given the model a q_T. One that a trainer has only prepared is still the base model."""
    return config is not None and config.kind != "untrained" and config.trained_temperatures is not None


def takes_temperature(sampler: str) -> bool:
    """Say whether a sampler can be given a long horizon T. "myopic" can, and multiplies its `temperature` by it."""
    return sampler == "myopic" or SAMPLERS[sampler].long_horizon is not None


def default_temperature(config: LHTSConfig, generation_config: GenerationConfig) -> float:
    """Return the T at which a model generates if a call sets nothing.

    For a trained checkpoint that is its stored T, or else 0.5 held within its trained range.
    """
    return SamplingParams().resolved(config, vars(generation_config)).long_horizon_temperature


def _check_model(sampler: str, config: LHTSConfig | None) -> None:
    if SAMPLERS[sampler].reads != "base" and (config is None or config.kind == "untrained"):
        raise ValueError(f"The sampler {sampler!r} needs a trained LHTS checkpoint as the model.")


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _schema_text(schema: Any) -> str:
    """Return a schema as JSON text, which can be hashed. Its keys keep their order, since replies follow that order."""
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
        elif hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is a {type(schema).__name__}")
        return json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f'`json_schema` must be a JSON object, such as {{"type": "object"}}: {error}.') from None


def check_repeats(length_policy: str | None, neutral_repeats: int) -> None:
    if neutral_repeats and length_policy == "exact":
        raise ValueError(
            '`neutral_repeats` measures the bonus from a length cost, and `length_policy="exact"` has none. '
            'Use "stepwise" or "neutral", or remove `neutral_repeats`.'
        )


class Sampler(NamedTuple):
    """Describes one way to write a reply. Every command offers each entry of `SAMPLERS`: see docs/architecture.md."""

    label: str  # with {T}, {t} for ordinary temperature, and {K}
    method: Callable[[ResolvedParams, Rules], Method[Any]]
    pick: Literal["draw", "heaviest", "likeliest", "vote"] = "heaviest"  # how the reply is taken from the ended pool
    rival: str | None = None  # what someone would run instead, on the same budget
    reads: Reads = "base"
    long_horizon: float | None = None  # its default T, or None if it has no use for one
    is_wide: bool = False  # whether it takes K
    has_particles: bool = False
    is_deterministic: bool = False
    at_zero: str | None = None  # the sampler that it becomes at an ordinary temperature of 0
    about: str = ""  # its definition, for the report pages and the playground

    @property
    def title(self) -> str:
        """Its label without any settings, such as "vote of K particles"."""
        return re.sub(r"( at( T =)?)? \{[Tt]:g\}", "", self.label).format(K="K")

    def default_long_horizon(self, config: LHTSConfig | None) -> float:
        """Return its default T, kept within the trained range if it uses the trained model."""
        value = self.long_horizon or 1.0
        if self.reads == "base" or config is None or config.trained_temperatures is None:
            return value
        low, high = config.trained_temperatures
        return min(max(value, low), high)


def _samples(params: ResolvedParams, rules: Rules) -> IndependentSamples:
    return IndependentSamples(params.branches, rules, is_greedy=params.kind.is_deterministic)


def _beams(params: ResolvedParams, rules: Rules) -> BeamSearch:
    return BeamSearch(params.branches, rules)


def _particles(params: ResolvedParams, rules: Rules) -> DistinctParticles:
    return DistinctParticles(
        params.branches,
        rules,
        params.neutral_repeats or 0,
        steered=params.kind.reads == "both",
        run_on=params.kind.pick == "vote",
        temperature=params.temperature,
    )


def _search(params: ResolvedParams, rules: Rules) -> Search:
    return Search(params.branches, rules, params.length_bonus or 0.0)


SAMPLERS: dict[str, Sampler] = {
    "greedy": Sampler("greedy", _samples, is_deterministic=True, about="Takes the likeliest token at every step."),
    "myopic": Sampler(
        "myopic temperature {t:g}",
        _samples,
        rival="greedy",
        at_zero="greedy",
        about="Ordinary temperature. It draws one token at a time, and cannot look ahead.",
    ),
    "vote": Sampler(
        "vote of {K} at {t:g}",
        _samples,
        pick="vote",
        rival="beam",
        is_wide=True,
        about="Draws K replies at a myopic temperature, and takes the commonest answer.",
    ),
    "likeliest": Sampler(
        "likeliest of {K} at {t:g}",
        _samples,
        pick="likeliest",
        rival="vote",
        is_wide=True,
        about="Draws K replies at a myopic temperature, and takes the likeliest.",
    ),
    "beam": Sampler(
        "beam search of {K}",
        _beams,
        rival="vote",
        is_wide=True,
        is_deterministic=True,
        about="Keeps the K likeliest drafts, and takes the reply with the highest log p for each token.",
    ),
    "particles": Sampler(
        "{K} particles at T = {T:g}",
        _particles,
        pick="draw",
        rival="beam",
        is_wide=True,
        long_horizon=0.25,
        has_particles=True,
        at_zero="search",
        about="Keeps up to K drafts, weighted by how likely each is as a whole, and draws one by weight.",
    ),
    "search": Sampler(
        "search of {K} at T = {T:g}",
        _search,
        rival="beam",
        is_wide=True,
        long_horizon=0.43,
        is_deterministic=True,
        about="Keeps the K best drafts, reads on past the first reply to end, and pays a bonus for each new token.",
    ),
    "particle_vote": Sampler(
        "vote of {K} particles at T = {T:g}",
        _particles,
        pick="vote",
        rival="vote",
        is_wide=True,
        long_horizon=0.5,
        has_particles=True,
        at_zero="search",
        about="Runs K particles to their ends, and takes the answer that has the most weight.",
    ),
    "model": Sampler(
        "trained model at T = {T:g}",
        _samples,
        rival="myopic",
        reads="trained",
        long_horizon=0.5,
        at_zero="model_greedy",
        about="Draws one reply from the checkpoint, which was trained to favour replies that are likely as a whole.",
    ),
    "model_greedy": Sampler(
        "trained model at T = {T:g}, greedy",
        _samples,
        rival="greedy",
        reads="trained",
        long_horizon=0.5,
        is_deterministic=True,
        about="Takes the trained checkpoint's likeliest token at every step.",
    ),
    "model_particles": Sampler(
        "{K} particles at T = {T:g}, steered by the trained model",
        _particles,
        pick="draw",
        rival="particles",
        is_wide=True,
        reads="both",
        long_horizon=0.5,
        has_particles=True,
        at_zero="search",
        about="Particles, with the trained checkpoint choosing which drafts to keep.",
    ),
}


# ---- lhts_hf.hub.card_edits ----

"""Keeping a user's edits to a model card while its facts and figures are written anew.

A card's marker line holds a short hash of each line that we wrote. Those hashes are the common ancestor in a three-way
merge of the card as the user left it and the new card.
"""

import re
import zlib
from collections import defaultdict
from difflib import SequenceMatcher
from itertools import groupby

_MARKER = "<!-- lhts_hf updates this card, and keeps your edits. It wrote these lines: {} -->"
_ANY_MARKER = re.compile(r"<!-- lhts_hf (updates|rewrites) this card.*?(?:lines: ([0-9a-f ]*))? ?-->")
_PLACE = re.compile(r"name = ['\"].*")  # the snippet's folder or repository, which an upload changes
UNSIGNED = _MARKER.format("")  # stands in a card until `signed` fills it in


def is_generated(card: str) -> bool:
    """Return whether we wrote this card. The user takes one over by deleting its marker."""
    return bool(_ANY_MARKER.search(card))


def _hash(line: str) -> str:
    plain = _PLACE.sub("name", _ANY_MARKER.sub("marker", line)).rstrip()
    return f"{zlib.crc32(plain.encode(errors='surrogateescape')):08x}"[:6]


def signed(card: str) -> str:
    return card.replace(UNSIGNED, _MARKER.format(" ".join(map(_hash, card.splitlines()))), 1)


def is_unedited(card: str) -> bool:
    """Return whether this card is as we wrote it. One of version 0.1 counts as that while it has its marker."""
    marker = _ANY_MARKER.search(card)
    return marker is not None and (marker[2] is None or marker[2].split() == list(map(_hash, card.splitlines())))


def _written_lines(old: list[str], hashes: str | None, known: str) -> list[str]:
    """Return the hashes of the lines that we wrote in a card.

    A card of version 0.1 lists none. Ours are then its tables, and the lines that are also in `known`.
    """
    if hashes is not None:
        return hashes.split()
    ours = set(map(_hash, known.splitlines()))
    is_ours = [_hash(line) in ours or line.startswith("|") for line in old]
    # A blank line goes with the paragraph after it.
    owned = zip(old, is_ours, [*is_ours[1:], True], strict=True)
    return [_hash(line) for line, own, next_is_own in owned if (own if line else next_is_own)]


def _without_repeats(lines: list[str], card: str) -> list[str]:
    """Return added lines, without the paragraphs that `card` has already, as when a card is published a second time."""
    paragraphs = [list(group) for _, group in groupby(lines, key=bool)]
    kept: list[str] = []
    for paragraph in paragraphs:
        if paragraph[0] and "\n".join(["", *paragraph, ""]) in card:
            kept = kept[:-1]  # the blank line before it goes too
        else:
            kept += paragraph
    return kept


def with_edits(new: str, old: str, earlier: str = "") -> str:
    """Return the card `new`, with the lines that the user has added to, changed in or deleted from `old`.

    Args:
        new: The card that we would write.
        old: The card that is there, for which `is_generated` holds.
        earlier: Today's card of the model that `old` describes, if that is known.
    """
    old_lines, new_lines = old.splitlines(), new.splitlines()
    marker = _ANY_MARKER.search(old)
    written = _written_lines(old_lines, marker and marker[2], f"{new}\n{earlier}")

    def changes(lines: list[str]) -> list[tuple[str, int, int, int, int]]:
        return list(SequenceMatcher(None, written, list(map(_hash, lines)), autojunk=False).get_opcodes())

    added: dict[int, list[str]] = defaultdict(list)  # by the written line that they stand before
    deleted: set[int] = set()
    for tag, begin, end, first, last in changes(old_lines):
        if tag != "equal":
            deleted.update(range(begin, end))
            block = old_lines[first:last]
            added[begin] = block if tag == "replace" else _without_repeats(block, new)
    merged = []
    for tag, begin, end, first, last in changes(new_lines):
        if tag == "equal":
            for index, line in zip(range(begin, end), new_lines[first:last], strict=True):
                merged += added[index] + [line] * (index not in deleted)
        else:
            theirs = [line for index in range(begin, end) for line in added[index]]
            merged += [line for line in new_lines[first:last] if line not in theirs or not line] + theirs
    return "\n".join([*merged, *added[len(written)]]) + "\n" * new.endswith("\n")


# ---- lhts_hf.hub.saved_model ----

"""Which files of a folder or a Hub repository belong to the model in it, by their exact names.

Everything else there is the user's, and is never deleted or uploaded. This imports no torch.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self


CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
PIPELINE_RECORD = "lhts.json"
GGUF_ADAPTER = "adapter.gguf"
CARD_PLOTS = "lhts_plots.png"  # A checkpoint has this picture if its config's card describes one as "plots".
ENTRY_FILES = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, GGUF_ADAPTER)  # a loader finds a model by one of these
LHTS = "lhts"  # the `model_type` of a checkpoint

BASE_FOLDERS = ("reference/", "base/")  # where a checkpoint and an exported adapter keep a copy of the base model
SUBFOLDERS = (*BASE_FOLDERS, "base_adapter/", "unet/", "scheduler/")
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
)
_VOCABULARY = ("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json")
_TEMPLATE_FOLDER = "additional_chat_templates/"
_INDEX = ".index.json"
# The weights of a model of each kind, by the file that announces it. The first that is there is the one that loads.
_WEIGHTS = {
    CONFIG: ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin"),
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
    PIPELINE_INDEX: (),
    "scheduler_config.json": (),
}
TRAINING_ARGUMENTS = "training_args.bin"
_COMPANIONS = ("generation_config.json", "frozen_updates.safetensors", PIPELINE_RECORD, TRAINING_ARGUMENTS)
_OUR_MODELFILE = b'FROM "./model.gguf"'  # how that of an export for Ollama begins
_KIND_KEYS = ("model_type", "peft_type", "_class_name")
_SHARD = re.compile(r"-\d+-of-\d+(?=\.)")
_RELATIVE_IMPORT = re.compile(rb"^\s*from \.(\w+) import", re.MULTILINE)


def is_tokenizer_file(name: str) -> bool:
    return name in (*_TOKENIZER, *_VOCABULARY) or (name.startswith(_TEMPLATE_FOLDER) and name.endswith(".jinja"))


def is_reserved(name: str) -> bool:
    """Return whether a saved model's configuration or weights can have this name."""
    last = _SHARD.sub("", name.rpartition("/")[2]).removesuffix(_INDEX)
    return last in (*_WEIGHTS, *_COMPANIONS) or any(last in weights for weights in _WEIGHTS.values())


def is_local_path(name: object) -> bool:
    """Return whether a model's stored name is a path on somebody's machine, and so no Hub id."""
    return isinstance(name, str) and bool(re.match(r"[/\\~.]|[A-Za-z]:[/\\]", name))


@dataclass(frozen=True)
class SavedModel:
    """The files of a folder or a repository, which may hold a model.

    Attributes:
        names: The files' paths from the top, with forward slashes.
        read: A function from one of `names` to that file's content.
    """

    names: frozenset[str]
    read: Callable[[str], bytes]

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """Look at a local folder, which need not exist. Only the subfolders that a model can have are listed."""
        prefixes = [prefix for prefix in ("", *SUBFOLDERS, _TEMPLATE_FOLDER) if (folder / prefix).is_dir()]
        names = [prefix + entry.name for prefix in prefixes for entry in os.scandir(folder / prefix) if entry.is_file()]
        return cls(frozenset(names), lambda name: (folder / name).read_bytes())

    def settings(self, name: str) -> Json:
        """Return what a JSON file holds. It is empty if the file is missing, or holds anything but an object."""
        try:
            found = json.loads(self.read(name)) if name in self.names else {}
        except ValueError:
            return {}
        return found if isinstance(found, dict) else {}

    @cached_property
    def kind(self) -> str | None:
        """A name that is the same for models of the same sort, such as "lhts" or "gpt2". None if there is no model."""
        for entry in (ADAPTER_CONFIG, CONFIG, PIPELINE_INDEX):
            if kind := self._announced(entry):
                return kind
        return "gguf" if GGUF_ADAPTER in self.names else None

    @property
    def is_ours(self) -> bool:
        """Whether this is an LHTS checkpoint, or a diffusion pipeline that LHTS trained."""
        return self.kind == LHTS or bool(self._announced(PIPELINE_INDEX) and self.settings(PIPELINE_RECORD))

    @cached_property
    def files(self) -> set[str]:
        """The model's own files, with its tokenizer's, and without its card."""
        if self.kind is None:
            return set()
        own = {name for prefix in ("", *SUBFOLDERS) if self._has_part(prefix) for name in self._part(prefix)}
        if self.kind == LHTS:
            own |= self._code()
            card = self.settings(CONFIG).get("card")
            own |= {CARD_PLOTS} if isinstance(card, dict) and card.get("plots") else set()
        if self.kind == "gguf":
            own |= {GGUF_ADAPTER, "Modelfile"}
        elif self.kind != LHTS and "Modelfile" in self.names and self.read("Modelfile").startswith(_OUR_MODELFILE):
            own |= {"Modelfile", "Modelfile.legacy"}
        return own & self.names

    @property
    def base_name(self) -> str | None:
        """The Hub id or the folder of the model that this one was trained from, if it names one."""
        names = [self.settings(entry).get("base_model_name_or_path") for entry in (CONFIG, ADAPTER_CONFIG)]
        names.append(self.settings(PIPELINE_RECORD).get("base_model"))
        return next((name for name in names if name and isinstance(name, str)), None)

    def _announced(self, entry: str) -> str | None:
        settings = self.settings(entry)
        return next((str(settings[key]) for key in _KIND_KEYS if settings.get(key)), None)

    def _part(self, prefix: str) -> Iterator[str]:
        """Yield the names that the model, or its part in the subfolder `prefix`, may have."""
        for entry in (entry for entry in _WEIGHTS if self._announced(prefix + entry)):
            yield from (prefix + name for name in (entry, *_COMPANIONS))
            for weights in (prefix + name for name in _WEIGHTS[entry]):
                if {weights, weights + _INDEX} & self.names:
                    shards = self.settings(weights + _INDEX).get("weight_map", {}).values()
                    yield from (weights, weights + _INDEX, *(prefix + name for name in shards))
                    break
        if self.settings(f"{prefix}tokenizer_config.json"):
            has_one_file = f"{prefix}tokenizer.json" in self.names
            yield from (prefix + name for name in (*_TOKENIZER, *(() if has_one_file else _VOCABULARY)))
            yield from (name for name in self.names if name.startswith(_TEMPLATE_FOLDER) and is_tokenizer_file(name))

    def _has_part(self, prefix: str) -> bool:
        """Return whether the model uses this subfolder. If it does not, a model there is another one, of the user's."""
        config = self.settings(CONFIG)
        if prefix == "reference/":
            return config.get("model_type") == LHTS and not config.get("base_model_name_or_path")
        if prefix == "base_adapter/":
            return config.get("model_type") == LHTS and bool(config.get("base_adapter"))
        if prefix == "base/":
            return Path(self.settings(ADAPTER_CONFIG).get("base_model_name_or_path") or "").name == "base"
        return not prefix or bool(self._announced(PIPELINE_INDEX))

    def _code(self) -> set[str]:
        """Return a checkpoint's `modeling.py`, and in one of version 0.1 the files that this imports."""
        found: set[str] = set()
        waiting = {"modeling.py"}
        while waiting := (waiting & self.names) - found:
            found |= waiting
            modules = [module for name in waiting for module in _RELATIVE_IMPORT.findall(self.read(name))]
            waiting = {f"{module.decode()}.py" for module in modules}
        return found


# ---- lhts_hf.hub.card ----

"""A checkpoint's model card, written from its config."""

import codecs
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import GenerationConfig
from transformers.utils import cached_file


CARD_NAME = "README.md"
# The metadata in `config.card`, which stays true after more training.
_METADATA = ("license", "license_name", "license_link", "tags", "language", "datasets", "base_model")
LASTING = (*_METADATA, COPIED_BASE)
PLACE = 'name = "."  # this folder'
TAGS = ("lhts", "long-horizon-temperature-scaling")
FIGURES = {  # the title and the digits of each
    "elbo": ("ELBO", 2),
    "gain": ("gain", 2),
    "log_likelihood": ("log p/token", 2),
    "repetition_1": ("rep-1", 3),
    "repetition_4": ("rep-4", 3),
    "length": ("length", 1),
    "stopped": ("stopped", 2),
}
_DISTINCT = {"distinct_outputs": ("distinct samples", 2)}  # measured where there is no prompt
_SOURCES = {"corpus": "a corpus", "reference": "samples of the base model", "myopic": "myopic samples"}
_OF_AN_EXPORT = "The distance of these weights from the trained model is given above. Its own card has its results."
_TEMPLATE = """\
---
{{ card_data }}
---
{{ marker }}

# {{ title }}

{{ summary }}

## Use

{{ usage }}

## Training

| | |
|---|---|
{% for name, fact in facts.items() -%}
| {{ name }} | {{ fact }} |
{% endfor %}
## Results

{{ results }}

## Limits

{% for limit in limits -%}
- {{ limit }}
{% endfor %}
"""


def _as_str(card: bytes) -> str:
    return card.decode(errors="surrogateescape")


def is_model_card(readme: bytes) -> bool:
    """Return whether a README is meant for the Hub: it is ours, or it begins with a card's metadata."""
    return is_generated(_as_str(readme)) or readme.removeprefix(codecs.BOM_UTF8).startswith(b"---")


def copy_card(source: Path, target: Path) -> None:
    """Put the card of `source`, if it has one, where a copy of the model will be saved, so that edits go along."""
    if (source / CARD_NAME).is_file() and is_model_card(card := (source / CARD_NAME).read_bytes()):
        (target / CARD_NAME).write_bytes(card)


def merged_card(new: bytes, place: SavedModel) -> bytes | None:
    """Return the card `new` with the user's edits to the one in `place`, or None if that one is all the user's."""
    if CARD_NAME not in place.names:
        return new
    if not is_generated(old := _as_str(place.read(CARD_NAME))):
        return None
    earlier = ""
    if place.kind == LHTS:
        with suppress(ValueError, KeyError, TypeError):  # a damaged or newer checkpoint may be replaced too
            earlier = render_card(LHTSConfig.from_dict(place.settings(CONFIG)), None)
    return with_edits(_as_str(new), old, earlier).encode(errors="surrogateescape")


def find_license(name: str | None, **kwargs: Any) -> dict[str, str]:
    """Return the licence fields on a model's card, or {} if it has none, or cannot be reached."""
    try:
        data = ModelCard.load(Path(str(cached_file(name, CARD_NAME, **kwargs)))).data.to_dict() if name else {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return {key: value for key, value in data.items() if key.startswith("license") and key in LASTING}


def as_text(value: object) -> str:
    """Return Markdown that shows `value` as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|#&~!$])", r"\\\1", " ".join(str(value).split()))


def hub_id(name: str | None) -> str | None:
    """Return `name`, unless it is a folder of this machine."""
    return name if name and not is_local_path(name) else None


def hub_base(config: LHTSConfig) -> str | None:
    """Return the id of the base model on the Hub, if it has one."""
    card = config.card or {}
    return hub_id(config.base_model_name_or_path) or card.get("base_model") or card.get(COPIED_BASE)


def fill_card(metadata: Json, **sections: object) -> str:
    """Return a whole card of any kind of model: the Hub's `metadata`, and the `sections` that the template names."""
    tags = list(dict.fromkeys([*TAGS, *metadata.get("tags", [])]))
    data = ModelCardData(**{"license": "unknown", **metadata, "tags": tags})
    return signed(ModelCard.from_template(data, None, _TEMPLATE, marker=UNSIGNED, **sections).content)


def name_repository(card: bytes, repo_id: str) -> bytes:
    """Have the card's snippet load from the Hub, and not from the folder that it is run in."""
    return card.replace(PLACE.encode(), f"name = {repo_id!r}".encode())


def _usage(config: LHTSConfig) -> str:
    low, high = config.trained_temperatures or (1, 1)
    text = "It needs transformers and peft. Add `num_particles=8` to come closer to the target, at more cost."
    arguments = f"long_horizon_temperature={min(max(0.5 if (config.card or {}).get('chat') else 0.8, low), high):g}"
    prompt = '"the best way to"'
    if (config.card or {}).get("chat"):
        prompt = '[{"role": "user", "content": "Name a colour."}]'
    return (
        f"{text}\n\n```python\nfrom transformers import pipeline\n\n{PLACE}\n"
        f'generate = pipeline("text-generation", name, trust_remote_code=True)\nprompt = {prompt}\n'
        f'print(generate(prompt, {arguments}, max_new_tokens=20)[0]["generated_text"])\n```'
    )


def _licence(fields: Json) -> str:
    name = fields.get("license_name") or fields.get("license")
    return f", under the licence {as_text(name)}" if name else ""


def _training_facts(config: LHTSConfig) -> dict[str, str]:
    base = hub_base(config)
    run = (config.card or {}).get("training")
    revision = f" at revision {as_text(config.base_model_revision)}" if config.base_model_revision else ""
    licence = _licence(config.card or {})
    facts = {"Base model": (as_text(base) + revision if base else "A local model") + licence}
    if adapter := config.base_adapter:
        name = as_text(adapter["name"]) if adapter.get("name") else "A local one"
        facts["Finetuned with the peft adapter"] = f"{name}{_licence(adapter)}. A copy is in base_adapter/."
    if config.trained_temperatures is None:
        facts["Trained range"] = "None. This model is untrained, and so only myopic."
    else:
        facts["Trained weights"] = f"LoRA of rank {config.adapter['r']}" if config.adapter else "All"
        if not (config.is_base_at_one or config.myopic_skip or config.lookahead_rank):
            facts["Reads T through"] = "The temperature prefix alone"
        facts["Trained range"] = "T from {:g} to {:g}".format(*config.trained_temperatures)
        facts["Horizon"] = f"{config.horizon} tokens"
    facts["Length policy"] = as_text(config.length_policy)
    if run:
        loops = f", with no bonus for repeated {run['neutral_repeats']}-grams" if run["neutral_repeats"] else ""
        loss = "The tempered ELBO of the model's own samples"
        if run["sample_source"] in _SOURCES:
            loss = f"The {run['estimator'].replace('_', ' ')} estimator on {_SOURCES[run['sample_source']]}"
        if run["sample_source"] == "particles":
            loss = "The weighted likelihood of pools of particles"
        if run["sample_source"] == "siblings":
            loss = "Comparisons between the likely tokens of each step"
        facts["Loss"] = loss + loops
        facts["Compute"] = (
            f"{run['steps']:,} steps, {run['tokens']:,} tokens, {run['seconds'] / 60:.1f} minutes on "
            f"{as_text(run['hardware'])}, sampling included"
        )
        if earlier := run.get("earlier"):
            facts["Compute"] += (
                f". With the runs that it continues: {earlier['tokens'] + run['tokens']:,} tokens and "
                f"{(earlier['seconds'] + run['seconds']) / 60:.1f} minutes"
            )
    return facts


def _results(card: Json) -> str:
    parts = []
    if results := card.get("results"):
        shown = FIGURES | (_DISTINCT if any(row.get("distinct_outputs") for row in results["rows"]) else {})
        titles = ["T", "sampler", *(title for title, _ in shown.values())]
        lines = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
        for row in results["rows"]:
            figures = " | ".join(show(row[key], digits) for key, (_, digits) in shown.items())
            lines.append(f"| {row['long_horizon_temperature']:g} | {as_text(row['name'])} | {figures} |")
        parts += [
            as_text(results["setting"]),
            "\n".join(lines),
            "The tempered ELBO rises as a sampler nears p^(1/T). Gain is in nats an output, over the best myopic "
            "temperature that was tried. rep-n is the share of repeated n-grams, and stopped is the share of outputs "
            "that reached an end token. Intervals are 95%, over prompts.",
        ]
    elif watched := card.get("watched"):
        parts.append(
            f"At T = {watched['long_horizon_temperature']:g}, these weights gained {show(watched['gain'])} nats of "
            f"tempered ELBO over myopic sampling at the same T (95% interval, {watched['num_prompts']} prompts, up to "
            f"{watched['max_new_tokens']} tokens). That baseline is not tuned."
        )
    if not results:
        parts.append("Not yet compared with tuned myopic temperature. `lhts evaluate --write_card` adds that here.")
    if plots := card.get("plots"):
        parts.append(f"![{as_text(plots)}]({CARD_PLOTS})")
    return "\n\n".join([*parts, *filter(None, [card.get("notes")])])


def _model_index(results: Json) -> list[EvalResult]:
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type="custom",
            dataset_name=results["prompts"],
            metric_type="tempered_elbo_gain",
            metric_name=f"Nats over tuned myopic temperature at T = {row['long_horizon_temperature']:g}",
            metric_value=round(row["gain"]["value"], 3),
        )
        for row in results.get("rows", [])
        if row["name"] == "model" and row["gain"]
    ]


def _default_temperatures(config: LHTSConfig, generation_config: GenerationConfig | None) -> dict[str, str]:
    if generation_config is None or config.trained_temperatures is None:
        return {}
    generating = default_temperature(config, generation_config)
    scoring = getattr(generation_config, "long_horizon_temperature", None) or 1
    return {"Given no T": f"It generates at T = {generating:g}, and `forward` scores at T = {scoring:g}"}


def render_card(
    config: LHTSConfig,
    generation_config: GenerationConfig | None,
    usage: str | None = None,
    library_name: str = "transformers",
) -> str:
    """Return the card of a checkpoint. An export of it gives its own `usage`, in Markdown.

    An export's weights are not the measured ones, so its card has only the figures in its `usage`.
    """
    card = config.card or {}
    base = hub_base(config)
    title = f"LHTS for {base}" if base else "An LHTS model"
    metadata = {"library_name": library_name, "pipeline_tag": "text-generation", "base_model": base}
    metadata |= {key: value for key, value in card.items() if key in _METADATA}
    index = [] if usage else _model_index(card.get("results") or {})
    return fill_card(
        {**metadata, "model_name": title, "eval_results": index} if index else metadata,
        title=as_text(title),
        summary="Ordinary temperature sharpens one token at a time. This model uses Long Horizon Temperature Scaling "
        "(Shih, Sadigh and Ermon, 2023): it aims at p(x)^(1/T) over the whole output, where p is the base model.",
        usage=usage or _usage(config),
        facts=_training_facts(config) | _default_temperatures(config, generation_config),
        results=_OF_AN_EXPORT if usage else _results(card),
        limits=[
            "It only approximates the target, and is not trained for T outside its range.",
            "The target favours repetition and early stops. Being closer to it is not shown to make text better.",
            "It keeps the faults and biases of its base model.",
        ],
    )


# ---- lhts_hf.hub.guard ----

"""The one guard on what is replaced or deleted, which commands and Python's calls share.

A run names its inputs with `protecting`. Before its long work it calls `claiming` for result files, or `check_folder`
for a model. An input is never replaced, and anything else of the user's only with `overwrite`. This imports no torch.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path


Name = str | os.PathLike[str] | None

_inputs: ContextVar[tuple[Path, ...]] = ContextVar("inputs", default=())
_overwrite: ContextVar[bool] = ContextVar("overwrite", default=False)


def protect(names: Iterable[Name]) -> None:
    """Add to the inputs, until the enclosing `protecting` ends. Names that are no local path are passed over."""
    paths = [Path(os.path.expanduser(name)) for name in names if name]
    _inputs.set((*_inputs.get(), *(path.resolve() for path in paths if os.path.exists(path))))


@contextmanager
def protecting(names: Iterable[Name] = ()) -> Iterator[None]:
    """Treat these files and folders as inputs. A model's folder stands for its files and those of its base model."""
    token = _inputs.set(_inputs.get())
    try:
        protect(names)
        yield
    finally:
        _inputs.reset(token)


def may_overwrite() -> bool:
    """Return whether the run that is under way was told to overwrite its results."""
    return _overwrite.get()


def _identity(path: Path) -> tuple[int, int]:
    """Return what all paths to one file share, through links of either kind."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _may_be_read(name: str) -> bool:
    return "/" not in name and (is_reserved(name) or is_tokenizer_file(name))


def _input_files(own_folders: Collection[Path]) -> Iterator[Path]:
    waiting = list(_inputs.get())
    seen = set()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        saved = SavedModel.in_folder(path)
        if saved.kind is None:
            inside = [own for own in own_folders if path in own.parents and SavedModel.in_folder(own).is_ours]
            files = filter(Path.is_file, (path, *path.rglob("*")))
            yield from (file for file in files if not any(map(file.is_relative_to, inside)))
            continue
        if not (saved.is_ours and path in own_folders):
            yield from (path / name for name in saved.names if name in saved.files or _may_be_read(name))
        if saved.base_name and (base := path / saved.base_name).is_dir():
            waiting.append(base.resolve())


def inputs_among(paths: Iterable[Path], own_folders: Collection[Path] = ()) -> list[Path]:
    """Return those of `paths` that are inputs. A checkpoint of ours in one of `own_folders` does not count as one."""
    existing = [path for path in paths if path.is_file()]
    if not existing:
        return []
    protected = set(map(_identity, _input_files([folder.resolve() for folder in own_folders])))
    return [path for path in existing if _identity(path) in protected]


def refuse_inputs(paths: Iterable[Path], own_folders: Collection[Path] = ()) -> None:
    if found := inputs_among(paths, own_folders):
        raise FileExistsError(
            f"{found[0]} is this run's input, or a part of its base model, and is never replaced. Choose another "
            "output."
        )


def _refuse_folders(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            raise FileExistsError(f"{path} is a folder, where a file must be written. Choose another output.")


@contextmanager
def claiming(paths: Sequence[Path], overwrite: bool, remedy: str = "pass --overwrite") -> Iterator[None]:
    """Make sure, before the long work, that its result files will replace nothing unasked, and keep other runs away."""
    with locked(paths[0], paths[0].with_name(f".{paths[0].stem}.lhts-lock")):
        refuse_inputs(paths)
        _refuse_folders(paths)
        if not overwrite and (existing := list(filter(os.path.lexists, paths))):
            raise FileExistsError(f"{existing[0]} already exists. Choose another output, or {remedy}.")
        token = _overwrite.set(overwrite)
        try:
            yield
        finally:
            _overwrite.reset(token)


def check_folder(folder: Path, names: Iterable[str], own: Collection[str], overwrite: bool, remedy: str) -> None:
    """Refuse to write the files `names` into `folder`, unless that loses nothing of the user's.

    Args:
        folder: Where a model is to be saved.
        names: The files that will be written or deleted, relative to `folder`.
        own: The files there that may go without being asked, since they are this model's or this run's.
        overwrite: Whether the user has asked for other files to be replaced.
        remedy: What to advise if they have not.
    """
    obstacles = {name: found for name in sorted(names) if (found := obstacle(folder, name))}
    refuse_inputs([folder / name for name in obstacles] + list(obstacles.values()), [folder])
    _refuse_folders(obstacles.values())
    if not overwrite and (others := [found for name, found in obstacles.items() if name not in own]):
        holds_model = SavedModel.in_folder(folder).files - set(own)
        problem = f"{folder} already holds a model" if holds_model else f"{others[0]} already exists"
        raise FileExistsError(f"{problem}, which saving would replace. {remedy}")


# ---- lhts_hf.hub.pushing ----

"""The one way to upload, for `lhts publish`, `push_to_hub` and the trainers.

Only a model's own files are sent, in one commit that also removes those of the repository's earlier model.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitInfo,
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, RevisionNotFoundError
from transformers.utils import SAFE_WEIGHTS_NAME


LICENCE_FILES = tuple(stem + suffix for stem in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md"))
Release = dict[str, Path | bytes]  # what is uploaded: each file's name in the repository, and its content
Token = str | bool | None  # as huggingface_hub takes it: None or True is the one of `hf auth login`
_ON_LOCAL_BASE = "This is an adapter, and others could not load its base model, which has no Hub id"
_SAFE = "Your files are unchanged, and it is safe to try again."


def _is_lost_connection(error: Exception) -> bool:
    """Return whether the network failed.

    Classes go by name, since huggingface_hub has changed its HTTP library before.
    """
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"TransportError", "ConnectionError", "TimeoutError", "LocalEntryNotFoundError"})


def require_token(repo_id: str, token: Token) -> None:
    if token is False or not (token if isinstance(token, str) else get_token()):
        raise PermissionError(
            f"Pushing to {repo_id} needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN."
        )


@contextmanager
def explaining_hub_errors(repo_id: str, token: Token) -> Iterator[None]:
    """Turn a missing token, a refusal or a lost connection into one error with the remedy."""
    require_token(repo_id, token)
    try:
        yield
    except OfflineModeIsEnabled as error:
        raise ConnectionError(f"Cannot push to {repo_id} in offline mode. Unset HF_HUB_OFFLINE.") from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        said = f": {error.server_message}" if error.server_message else ""
        remedy = "Check the name, and that your token is valid and may write there. " if status < 429 else ""
        raise OSError(f"The Hub refused the push to {repo_id} (HTTP {status}{said}). {remedy}{_SAFE}") from error
    except Exception as error:
        if not _is_lost_connection(error):
            raise
        raise ConnectionError(f"The connection failed while pushing to {repo_id}: {error}. {_SAFE}") from error


def create_repository(api: HfApi, repo_id: str, private: bool | None) -> str:
    """Create the repository if it is new, and return its full id.

    The Hub ignores `private` for one that exists, so a public one is then refused.
    """
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and api.model_info(repo_id).private is False:
        raise PermissionError(
            f"{repo_id} exists and is public, so nothing was uploaded. Make it private on the Hub, or use another name."
        )
    return repo_id


def _base_refusal(problem: str) -> PermissionError:
    return PermissionError(
        f"{problem}, so nothing was uploaded. If you may share the base model's weights, pass --include_base, or in "
        "Python `include_base=True`. Or else train from a base model that is on the Hub, and name it by its id."
    )


def check_works_without_base(config: LHTSConfig) -> None:
    """Refuse to upload a checkpoint that is of no use without its base model's weights."""
    if config.kind == "untrained":
        raise _base_refusal("This model is untrained, and its weights are the base model's")
    if config.kind == "adapter" and not hub_id(config.base_model_name_or_path):
        raise _base_refusal(_ON_LOCAL_BASE)


def _without_local_paths(settings: Json) -> Json:
    """Return settings that say nothing of this machine.

    A base model's name stays if it is a Hub id or the copy beside it.
    """
    bases = {key: settings[key] for key in ("base_model", "base_model_name_or_path") if key in settings}
    return without_paths(settings) | {key: name if name == "./base" else hub_id(name) for key, name in bases.items()}


def release_of(folder: Path, include_base: bool = False, card: str | None = None) -> Release:
    """Choose the files to upload from a saved model's folder.

    Args:
        folder: A checkpoint, an export or a diffusion pipeline. Other files in it are left out.
        include_base: Also send the base model's weights, which the folder must then hold.
        card: The card to send if the folder's README is missing, or is no model card.
    """
    saved = SavedModel.in_folder(folder)
    names = (saved.files - {TRAINING_ARGUMENTS}) | (saved.names & set(LICENCE_FILES))
    if not include_base:
        if saved.kind == LHTS:
            check_works_without_base(LHTSConfig.from_dict(saved.settings(CONFIG)))
        elif is_local_path(saved.base_name) and not saved.is_ours:
            raise _base_refusal(_ON_LOCAL_BASE)
        names = {name for name in names if not name.startswith(BASE_FOLDERS)}
    release: Release = {name: folder / name for name in sorted(names)}
    for name in (name for name in names if name.endswith((CONFIG, "_index.json", PIPELINE_RECORD))):
        if (clean := _without_local_paths(settings := saved.settings(name))) != settings:
            release[name] = (json.dumps(clean, indent=2) + "\n").encode()
    if CARD_NAME in saved.names and is_model_card(readme := saved.read(CARD_NAME)):
        release[CARD_NAME] = readme
    elif card is not None:
        release[CARD_NAME] = card.encode()
    return release


def _in_repository(api: HfApi, repo_id: str, revision: str | None) -> SavedModel:
    @cache
    def read(name: str) -> bytes:
        return Path(api.hf_hub_download(repo_id, name, revision=revision)).read_bytes()

    try:
        return SavedModel(frozenset(api.list_repo_files(repo_id, revision=revision)), read)
    except RevisionNotFoundError:
        return SavedModel(frozenset(), read)


def _card_to_send(card: bytes, earlier: SavedModel) -> bytes | None:
    """Return `card` with the edits that were made on the Hub, or None if a person wrote the whole card there."""
    if not is_generated(card.decode(errors="replace")):
        return card
    if merged := merged_card(card, earlier):
        return merged
    is_only_metadata = not ModelCard(earlier.read(CARD_NAME).decode(errors="replace"), True).text.strip()
    return card if is_only_metadata else None


def upload(
    release: Release, repo_id: str, *, private: bool | None = None, token: Token = None, **commit: Any
) -> CommitInfo:
    """Make the repository hold this model, and no part of an earlier one. `commit` goes to `HfApi.create_commit`.

    `upload_folder` would not do: with Xet it spreads the files over several commits.
    """
    api = HfApi(token=token)
    revision = commit.get("revision")
    new = SavedModel(frozenset(release), lambda name: _content(release[name]))
    with explaining_hub_errors(repo_id, token):
        repo_id = create_repository(api, repo_id, private)
        if repo_id == new.base_name:
            raise FileExistsError(f"{repo_id} is this model's base model, and is never replaced. Choose another name.")
        if revision and not revision.startswith("refs/pr") and not commit.get("create_pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        earlier = _in_repository(api, repo_id, revision)
        files = {name: content for name, content in release.items() if name != CARD_NAME}
        if CARD_NAME in release and (card := _card_to_send(name_repository(new.read(CARD_NAME), repo_id), earlier)):
            files[CARD_NAME] = card
        stale = earlier.files - new.names
        if f"{SAFE_WEIGHTS_NAME}.index.json" in new.names:
            stale |= earlier.names & {SAFE_WEIGHTS_NAME}  # it would be loaded in place of the shards
        if not any(map(is_tokenizer_file, new.names)):  # the tokenizer has a `push_to_hub` of its own
            stale = {name for name in stale if not is_tokenizer_file(name)}
        operations: list[CommitOperation] = [CommitOperationAdd(name, content) for name, content in files.items()]
        operations += map(CommitOperationDelete, sorted(stale))
        commit["commit_message"] = commit.get("commit_message") or "Upload model"
        return api.create_commit(repo_id, operations, **commit)


def _content(file: Path | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


# ---- lhts_hf.hub.staging ----

"""Saving a model into a folder that may hold an earlier model, or files of the user's."""

import filecmp
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path



def unchanged_files(scratch: Path, folder: Path, names: Collection[str]) -> set[str]:
    """Return those of `names` that are the same in both folders, byte for byte."""
    return set(filecmp.cmpfiles(scratch, folder, names, shallow=False)[0])


def replace_model(
    scratch: Path,
    folder: Path,
    own: Collection[str] = (),
    *,
    overwrite: bool = False,
    keeps_tokenizer: bool = False,
    remedy: str = "Choose another folder.",
    stale: Collection[str] = (),
    last: Collection[str] = ENTRY_FILES,
) -> None:
    """Move the whole model in `scratch` into `folder`, and then delete what is left of the earlier model there.

    The user's edits to the card are kept, and so is a README that is all theirs.

    Args:
        scratch: The new model, on the same file system as `folder`.
        folder: Where it goes.
        own: The files in `folder` that may go without being asked.
        overwrite: Also replace the user's files of the same names, and any other model. Inputs are still refused.
        keeps_tokenizer: Leave the tokenizer that is there, which is saved by a call of its own.
        remedy: What a refusal advises.
        stale: Further files of the earlier model.
        last: The files that make the folder look whole, which are moved last.
    """
    earlier = SavedModel.in_folder(folder)
    names = set(files_in(scratch)) - {CARD_NAME}
    stale = {name for name in {*earlier.files, *stale} - names if not (keeps_tokenizer and is_tokenizer_file(name))}
    harmless = set() if overwrite else unchanged_files(scratch, folder, names - set(own))
    check_folder(folder, names | stale, {*own, *harmless}, overwrite, remedy)
    card = scratch / CARD_NAME
    if card.exists():
        if merged := merged_card(card.read_bytes(), earlier):
            card.write_bytes(merged)
        else:
            card.unlink()
    if card.exists():
        refuse_inputs([folder / CARD_NAME], [folder])
    move_into(scratch, folder, last)
    remove_files(folder, sorted(stale))


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to save a checkpoint in. Once it is whole, it replaces any checkpoint in `folder`."""
    earlier = SavedModel.in_folder(folder)
    own = earlier.files if earlier.is_ours else set()
    remedy = "Only an LHTS checkpoint is replaced. Choose another folder."
    check_folder(folder, earlier.files, own, False, remedy)  # before the long work of saving
    with scratch_in(folder) as scratch:
        yield scratch
        replace_model(scratch, folder, own, keeps_tokenizer=True, remedy=remedy)


# ---- lhts_hf.hf.generation_constraints ----

"""A caller's logits processors and stopping criteria, applied to particles, which move between rows and end early."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


Processor = Callable[..., Tensor]  # from ids and scores to new scores
Criterion = Callable[[Tensor, Tensor | None], Tensor | bool]


def is_stateless(callback: object) -> bool:
    """Say whether this is one of transformers' or our own, which work from their arguments alone."""
    module = type(callback).__module__
    return module.startswith("transformers.") or module.rpartition(".")[0] == __name__.rpartition(".")[0]


def _slot_ids(prompts: Tensor, pool: Pool) -> Tensor:
    """Return each slot's prompt and new tokens, (pools, slots, length), on the prompts' device."""
    tokens = to_device(pool.tokens, prompts.device)
    return torch.cat([prompts[:, None].expand(-1, tokens.shape[1], -1), tokens], 2)


def _stand_ins(pool: Pool) -> Tensor:
    """Replace each empty slot by a filled one of its pool, so that the caller's objects see only real prefixes."""
    return torch.where(pool.filled, torch.arange(pool.filled.shape[1]), pool.log_weights.argmax(1, keepdim=True))


@dataclass
class ProcessorsOnSlots:
    """Shows a processor K rows for each prompt at every step, so that a row's place still tells its prompt."""

    prompts: Tensor
    processors: Processor

    def __call__(self, live: Pool, scores: Tensor) -> Tensor:
        slots = _stand_ins(live)
        rows = live.rows.gather(1, slots).flatten()
        ids = _slot_ids(self.prompts, live.take(slots)).flatten(0, 1)
        processed = self.processors(ids.to(scores.device), scores[to_device(rows, scores.device)])
        return processed[to_device(live.filled.flatten().nonzero()[:, 0], scores.device)]


@dataclass
class RefusingRowState:
    """Refuses a processor that remembers something for each row, as grammar libraries do.

    Its memory would stay with the row when the particle moves on. So each particle is shown to it twice: in its own
    row, and in one that changes at every step. A processor that works from the ids gives both the same scores.
    """

    processor: Processor
    size: int

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        own = torch.arange(len(scores), device=scores.device).view(-1, self.size)
        shift = input_ids.shape[1]
        rows = torch.cat([own, own.roll(shift, 1)], 1).flatten()
        first, second = self.processor(input_ids[rows], scores[rows]).view(len(own), 2, self.size, -1).unbind(1)
        if not torch.allclose(first.roll(shift, 1), second, rtol=1e-4, atol=1e-4, equal_nan=True):
            name = getattr(self.processor, "__name__", type(self.processor).__name__)
            raise ValueError(
                f"The `logits_processor` {name} gives equal rows different scores, so it keeps a state for each row or "
                "is random. It cannot be used with `num_particles`, as particles move between rows. Make it work from "
                "`input_ids` alone, or remove one of the two."
            )
        return first.flatten(0, 1)


def _fork(criterion: Criterion) -> Criterion:
    """Copy a criterion with its own lists, sets, dicts and tensors. Tokenizers, events and the like stay shared."""
    if isinstance(criterion, list):
        return type(criterion)(map(_fork, criterion))
    forked = copy.copy(criterion)
    for name, value in getattr(forked, "__dict__", {}).items() if forked is not criterion else ():
        if isinstance(value, Tensor):
            vars(forked)[name] = value.clone()
        elif isinstance(value, list | set | dict):
            vars(forked)[name] = copy.copy(value)
    return forked


class CriteriaOnSlots:
    """Says which particles have ended, each by its own text.

    A caller's criterion may remember earlier steps, and may answer once for its whole batch, as those of
    lm-evaluation-harness do. So each particle has its own copy, which is shown a batch of that particle alone.
    """

    def __init__(self, prompts: Tensor, criteria: Sequence[Criterion]) -> None:
        self.prompts = prompts
        self.stateless = [criterion for criterion in criteria if is_stateless(criterion)]
        others = [criterion for criterion in criteria if not is_stateless(criterion)]
        self.copies = {(pool, ROOT): others for pool in range(len(prompts))} if others else {}

    def __call__(self, live: Pool, parents: Tensor) -> Tensor:
        ids = _slot_ids(self.prompts, live)
        stopped = torch.zeros_like(live.filled)
        for criterion in self.stateless:
            stopped |= torch.as_tensor(criterion(ids.flatten(0, 1), None)).cpu().view_as(stopped)
        if not self.copies:
            return stopped
        inherited = self.copies
        self.copies = {}
        for (pool, slot), link in zip(live.filled.nonzero().tolist(), live.links(), strict=True):
            self.copies[link.key] = [_fork(criterion) for criterion in inherited[link.parent]]
            for criterion in self.copies[link.key]:
                answers = torch.as_tensor(criterion(ids[pool, slot].expand(len(ids), -1), None)).flatten()
                stopped[pool, slot] |= bool(answers[pool % len(answers)])
        return stopped


# ---- lhts_hf.hf.generation_options ----

"""Which options of `generate` work with a temperature prefix and with particles."""

import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from torch import Tensor


Options = dict[str, Any]  # keywords of `generate`, or fields of a generation config

# Each option is listed with the value that switches it off. None switches off all of them.
_REFUSED: Options = {
    "assistant_model": None,
    "assistant_early_exit": None,
    "custom_generate": None,
    "guidance_scale": 1,
    "inputs_embeds": None,
    "token_healing": False,
    "token_type_ids": None,
}
_REFUSED_WITH_PARTICLES: Options = {
    "num_beams": 1,
    "cache": None,
    "prompt_lookup_num_tokens": None,
    "output_scores": False,
    "output_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "watermarking_config": None,
}
_CHANGE_THE_TARGET: Options = {
    "top_k": 0,
    "top_p": 1,
    "top_h": None,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "prefix_allowed_tokens_fn": None,
    "logits_processor": [],
}


def _in_use(options: Options, off_values: Options) -> str:
    names = [k for k, off in off_values.items() if options.get(k) is not None and (off is None or options[k] != off)]
    return ", ".join(f"`{name}`" for name in names)


def is_harness_call(stopping_criteria: Iterable[object] | None) -> bool:
    """Say whether lm-evaluation-harness is the caller, as its stopping criteria show."""
    return any(type(criterion).__module__.startswith("lm_eval.") for criterion in stopping_criteria or ())


def check_options(options: Options) -> None:
    """Refuse what no way of decoding supports."""
    size = options.get("num_particles")
    if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1):
        raise ValueError(f"`num_particles` must be a whole number of at least 1, not {size!r}.")
    if options.get("reward") is not None:
        raise ValueError(
            "A reward reads text, and this `generate` has only token ids. Use `LLM(model).generate(prompts, "
            "SamplingParams(reward=...))` from lhts_hf."
        )
    if refused := _in_use(options, _REFUSED):
        raise ValueError(f"{refused} cannot be used with a temperature prefix. Call `generate` without it.")
    if options.get("cache_implementation") == "paged":
        raise ValueError('`cache_implementation="paged"` cannot be used with a temperature prefix. Use another cache.')


def check_plain_options(own: Options) -> None:
    """Warn of the settings that a call gave for particles or the search, when it runs neither."""
    if unused := _in_use(own, {"length_policy": None, "neutral_repeats": 0, "length_bonus": None}):
        warnings.warn(f"{unused} has an effect only with `num_particles`.", stacklevel=4)


def check_particle_options(options: Options, myopic_temperatures: Tensor) -> None:
    """Refuse what particles and the search cannot do. The remedy depends on what made the call run them."""
    is_greedy = myopic_temperatures == 0
    problem = None
    if is_greedy.any() and not is_greedy.all():
        problem = "`temperature=0` for only some of the rows"
    elif refused := _in_use(options, _REFUSED_WITH_PARTICLES):
        problem = f"This value of {refused}"
    if problem and options.get("num_particles") is not None:
        raise ValueError(f"{problem} cannot be used with `num_particles`. Remove one of the two.")
    if problem:
        raise ValueError(
            f"{problem} cannot be used with the particles that give an untrained model its "
            "`long_horizon_temperature`. Remove it, or train the model. For ordinary temperature, pass `temperature` "
            "in place of `long_horizon_temperature`."
        )
    if is_greedy.all():  # the search ranks by the processed scores, so it undoes nothing
        return
    if changing := _in_use(options, _CHANGE_THE_TARGET):
        warnings.warn(
            f"With {changing}, particles may no longer sample p^(1/T): tokens that are ruled out leave the target, "
            "and the weights undo any softer penalty. To change the target, give lhts_hf's `LLM` a `reward` or a "
            "penalty in its `SamplingParams`.",
            stacklevel=4,
        )


def training_remark(config: LHTSConfig | None, temperatures: Tensor) -> str | None:
    """Return a warning if the model was not trained for plain sampling at these temperatures."""
    tempered = temperatures if config is not None and not config.is_base_at_one else temperatures[temperatures != 1]
    if len(tempered) == 0:
        return None
    if config is None or config.trained_temperatures is None:
        return "This model has had no training step yet, so its q_T has not learned to look ahead."
    low, high = config.trained_temperatures
    if tempered.min() > low - 1e-6 and tempered.max() < high + 1e-6:
        return None
    return (
        f"`long_horizon_temperature` is outside the trained range, {low:g} to {high:g}. Stay within it, or pass "
        "`num_particles` to correct toward the true target."
    )


def warn_about_training(config: LHTSConfig, temperatures: Tensor) -> None:
    if remark := training_remark(config, temperatures):
        warnings.warn(remark, stacklevel=4)


# ---- lhts_hf.backends.torch.predictor ----

"""Predict next tokens with a model in torch. `decode` runs one decoding method on that predictor to its end."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from operator import eq

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.fsdp import is_fsdp_managed_module


_FEW_PROMPTS = 8
_NONE = -1


@dataclass
class _Lane:
    """The sequences that one pass of a network extends together.

    A running row of the decoding loop has one sequence, or two if it needs the predictions of both p and q_T.
    """

    policy: Policy
    # (2, rows): the index of the sequence that gives each row's `log_p`, and of any other that gives its `log_q`.
    places: Tensor
    decoder: TreeDecoder | BatchDecoder | UnpaddedDecoder | None = None  # A batch gets one at its first pass.
    temperatures: Tensor = field(default_factory=lambda: torch.zeros(0))  # of each sequence
    parents: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))  # for the coming pass
    tokens: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    joining: list[Prompts] = field(default_factory=list)
    widths: range = range(0)  # All the prompts of a batch that has not yet run may be padded to these widths.

    def follow(self, extension: Extension, rows: int) -> None:
        """Keep the sequences of the rows that continue. With the rows that are about to join, there are `rows`."""
        places = self.places[:, extension.parents]
        is_own = places != _NONE
        self.parents = places[is_own]
        self.tokens = extension.tokens.expand(2, -1)[is_own]
        self.temperatures = self.temperatures[self.parents]
        self.places = torch.full((2, rows), _NONE)
        self.places[:, : places.shape[1]][is_own] = torch.arange(len(self.parents))
        self.joining = []

    def join(self, prompts: Prompts, table: int, first_row: int) -> None:
        count = len(prompts.input_ids)
        self.places[table, first_row : first_row + count] = len(self.temperatures) + torch.arange(count)
        self.temperatures = torch.cat([self.temperatures, prompts.temperatures])
        self.joining.append(prompts)

    def run(self, policy: Policy) -> Tensor:
        """Return each sequence's last hidden state. `policy` may be a quicker equivalent of the lane's own."""
        if isinstance(self.decoder, TreeDecoder):
            prompts = [pair for part in self.joining for pair in part.unpadded()]
            return self.decoder.advance(policy, self.parents, self.tokens, prompts)
        if self.decoder is None:
            kind = BatchDecoder if traits_of(policy.network).pads else UnpaddedDecoder
            parts = [part.padded_to(self.widths.start) for part in self.joining]
            self.decoder = kind(policy, Prompts(*map(torch.cat, zip(*parts, strict=True))))
        else:
            self.decoder.advance(self.parents, self.tokens)
        return self.decoder.hidden

    def distinct(self) -> tuple[Tensor, Tensor]:
        """Return the indices of the distinct sequences, and for each sequence its place among those."""
        each = torch.arange(len(self.temperatures))
        ends = [int(path.slots[-1]) for path in self.decoder.paths] if isinstance(self.decoder, TreeDecoder) else []
        if len(set(ends)) == len(ends):
            return each, each
        distinct, which = torch.tensor(ends).unique(return_inverse=True)
        return torch.empty_like(distinct).scatter_(0, which, each), which


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _suits_a_tree(policy: Policy, start: Start) -> bool:
    """Return whether these prompts should run as a tree of tokens, and not as a padded batch.

    A tree copies the keys of unrelated sequences at each step, which a batch does not. So on a CPU a batch is quicker
    for many prompts with one reply each, unless it would run many more tokens, as padding or as repeated prefixes.
    """
    if not takes_trees(policy.network):
        return False
    count, width = start.prompts.input_ids.shape
    if policy.device.type != "cpu" or start.branches > 1 or count <= _FEW_PROMPTS:
        return True
    prompts = sorted(tokens for tokens, _ in start.prompts.unpadded())
    distinct = [prompts[0], *(second for first, second in pairwise(prompts) if first != second)]
    if len(distinct) <= _FEW_PROMPTS or 2 * len(distinct) <= count:
        return True
    shared = [sum(takewhile(bool, map(eq, first, second))) for first, second in pairwise(distinct)]
    in_tree = sum(map(len, distinct)) - sum(shared)
    in_batch = len(distinct) * (width - min(shared)) + min(shared)
    return in_batch > in_tree * 9 / 8 + len(distinct) * WORTH_SHARING


class TorchPredictor:
    """Runs p and q_T in as few passes as the model allows.

    Args:
        p: The base model, or the only model to run.
        q: The trained model, if there is one.
        merges: Whether to add the adapter into a copy of the weights while all rows are at one temperature.
        spare_tokens: How many tokens of ended rows stay cached for later prompts, if the model takes trees.
    """

    def __init__(self, p: Policy, q: Policy | None = None, merges: bool = False, spare_tokens: int = 0) -> None:
        if is_fsdp_managed_module((q or p).network):  # Processes would differ in their steps, and hang.
            raise ValueError("A model that FSDP has sharded cannot sample this way. Save it, and load it whole.")
        self.p = p
        self.q = q or p
        self.merges = merges
        self.spare_tokens = spare_tokens
        # An adapter model at T = 1 is p, so both can run in one pass and the weights are read once.
        self._p_is_q_at_one = q is not None and q.network is p.network and q.is_base_at_one
        self._merged: dict[float, Policy] = {}
        self.clear()

    def clear(self) -> None:
        self._lanes: list[_Lane] = []
        self._temperatures = torch.zeros(0)

    def advance(self, extension: Extension, starts: Sequence[Start]) -> Prediction:
        first = len(extension.parents)
        self._temperatures = torch.cat(
            [self._temperatures[extension.parents], *(start.prompts.temperatures for start in starts)]
        )
        for lane in self._lanes:
            lane.follow(extension, len(self._temperatures))
        for start in starts:
            self._join(start, first)
            first += len(start.prompts.input_ids)
        self._lanes = [lane for lane in self._lanes if len(lane.temperatures) or isinstance(lane.decoder, TreeDecoder)]
        lanes = [lane for lane in self._lanes if len(lane.temperatures)]
        with torch.no_grad(), self.p.fast_products():
            return self._predict(lanes, may_merge=len(extension.parents) == 0)

    def _join(self, start: Start, first_row: int) -> None:
        base = start.prompts
        if self.p.prefix is None:
            base = base._replace(temperatures=torch.ones_like(base.temperatures))
        sequences = {
            "base": [(self.q if self._p_is_q_at_one else self.p, base)],
            "trained": [(self.q, start.prompts)],
        }
        sequences["both"] = sequences["base"] + sequences["trained"]
        width = base.input_ids.shape[1]
        widths = range(width, width + start.padding + 1)
        for table, (policy, prompts) in enumerate(sequences[start.reads]):
            trees = [lane for lane in self._lanes if isinstance(lane.decoder, TreeDecoder) and lane.policy is policy]
            wants_tree = bool(trees) or _suits_a_tree(policy, start)
            batches = [lane for lane in self._lanes if lane.decoder is None and _common(lane.widths, widths)]
            lane = next((lane for lane in (trees if wants_tree else batches) if lane.policy is policy), None)
            if lane is None:
                decoder = TreeDecoder(self.spare_tokens) if wants_tree else None
                lane = _Lane(policy, torch.full((2, len(self._temperatures)), _NONE), decoder, widths=widths)
                self._lanes.append(lane)
            lane.widths = _common(lane.widths, widths)
            lane.join(prompts, table, first_row)

    def _quickest(self, lane: _Lane, may_merge: bool) -> Policy:
        """Return the lane's policy. If its sequences have one temperature, return one that skips the adapter's work."""
        temperature, *others = set(lane.temperatures.tolist())
        if others or not self._p_is_q_at_one:
            return lane.policy
        if temperature == 1:
            return self.p
        if self.merges and may_merge:  # Merging takes time, which running rows should not wait for.
            self._merged = {}
            self._merged[temperature] = replace(self.q, merged=merged_weights(self.q.network, lane.temperatures))
        return self._merged.get(temperature, lane.policy)

    def _predict(self, lanes: list[_Lane], may_merge: bool) -> Prediction:
        states: list[Tensor] = []
        tables = []
        places = torch.full((2, len(self._temperatures)), _NONE)
        for lane in lanes:
            network = lane.policy.network
            with evaluation_mode(network) if network.training else nullcontext():
                hidden = lane.run(self._quickest(lane, may_merge))
            distinct, which = lane.distinct()
            hidden = take_rows(hidden, distinct)
            places = torch.where(lane.places == _NONE, places, which[lane.places] + sum(map(len, states)))
            head = self.p.head if self._p_is_q_at_one else lane.policy.head
            states.append(hidden)
            tables.append(lane.policy.normalize(head(hidden), lane.temperatures[distinct]))

        table = tables[0] if len(tables) == 1 else torch.cat([part.to(tables[0].device) for part in tables])
        log_p = take_rows(table, places[0])
        log_q = log_p
        if (places[1] != _NONE).any():
            log_q = take_rows(table, torch.where(places[1] == _NONE, places[0], places[1]))
        if len(lanes) > 1:  # A full finetune's p may be another width than its q.
            width = next(part.shape[1] for lane, part in zip(lanes, states, strict=True) if (lane.places[0] >= 0).any())
            states = [torch.cat([pad(part.to(table.device), (0, width - part.shape[1])) for part in states])]
        temperatures = to_device(self._temperatures, table.device)
        return Prediction(take_rows(states[0].to(table.device), places[0]), log_p, log_q, temperatures)


def decode(
    method: Method[State],
    prompts: Prompts,
    p: Policy,
    q: Policy | None = None,
    on_step: Callable[[State], None] | None = None,
) -> State:
    """Run `method` until it extends no row, and return its last state. To run q_T alone, give it as `p`."""
    with evaluation_mode(p.network), evaluation_mode((q or p).network):
        return run_alone(method, prompts, TorchPredictor(p, q), "base" if q is None else "both", on_step)


# ---- lhts_hf.backends.torch.traces ----

"""Sample replies and record values at every step, for training, calibration and measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


# It takes a prediction, the running replies and the step's index. It returns their tokens, then any values to record.
Choose = Callable[[Prediction, Tensor, int], Sequence[Tensor]]


def gumbel_noise(size: int, generator: torch.Generator) -> Tensor:
    """Return a vector of standard Gumbel noise. Added to log-probabilities, it makes their argmax a sample."""
    uniforms = torch.rand(size, generator=generator, device=generator.device)
    # log1p keeps the precision near 0, where the largest values come from. Half a step keeps it off 0.
    return uniforms.add_(2**-25).neg_().log1p_().neg_().log_().neg_()


class Trace(NamedTuple):
    """The values that were recorded for each reply at each step.

    The tables are allocated whole at the first step. Small tensors that outlived each step would lie between the freed
    tables of logits, whose memory the allocator could then not use again.
    """

    running: Tensor  # the replies that have not ended
    live: Tensor  # (most steps, replies): whether each reply was running at each step
    steps: int = 0
    values: Sequence[Tensor] = ()  # Each is (most steps, replies, ...), and is not initialised after `steps`.

    @classmethod
    def start(cls, replies: int, most_steps: int) -> "Trace":
        return cls(torch.arange(replies), torch.zeros(most_steps, replies, dtype=torch.bool))

    def record(self, values: Sequence[Tensor], going: Tensor) -> "Trace":
        """Write one step's values for the running replies, in place. `going` selects those that continue."""
        tables = self.values or [value.new_empty(*self.live.shape, *value.shape[1:]) for value in values]
        running = to_device(self.running, values[0].device)
        for table, value in zip(tables, values, strict=True):
            table[self.steps].zero_().index_copy_(0, running.to(value.device), value)
        self.live[self.steps, self.running] = True
        return Trace(self.running[going], self.live, self.steps + 1, tables)

    def tables(self) -> list[Tensor]:
        """Return `live` and then each recorded value, as (replies, steps, ...). Values are 0 after a reply's end."""
        tables = (self.live.to(self.values[0].device), *self.values)
        return [table[: self.steps].transpose(0, 1).clone(memory_format=torch.contiguous_format) for table in tables]


@dataclass
class IndependentRows:
    """A decoding method that writes one reply to each prompt, with the tokens that `choose` picks."""

    choose: Choose
    max_new_tokens: int
    end_token_ids: Sequence[int]
    branches: int = 1

    def init(self, prompts: Prompts) -> Trace:
        return Trace.start(len(prompts.input_ids), self.max_new_tokens)

    def step(self, state: Trace, prediction: Prediction) -> tuple[Trace, Extension]:
        chosen = self.choose(prediction, state.running, state.steps)
        tokens = chosen[0].cpu()  # the step's one wait for the device
        going = (~is_end(tokens, self.end_token_ids) & (state.steps + 1 < self.max_new_tokens)).nonzero()[:, 0]
        return state.record(chosen, going), Extension(going, tokens[going])


class Completions(NamedTuple):
    """Sampled tokens and what p computed for them. Each is (replies, steps, ...), and is 0 after a reply's end."""

    live: Tensor
    tokens: Tensor
    forks: Tensor  # Within a step, this is equal for replies that have the same prompt and earlier tokens.
    hidden: Tensor  # the state of p that the token was predicted from
    log_probs: Tensor  # log p(token)
    log_normalizers: Tensor  # log S, where S sums p(token)^(1/T) over the vocabulary
    log_proposal: Tensor  # the token's log-probability under the distribution that it was drawn from
    divergences: Tensor  # the step's KL divergence of q_T from myopic temperature, or 0 with no q


class Replies(NamedTuple):
    """The state of `ForkingReplies`."""

    live: Pool
    trace: Trace
    rows: Tensor  # the running row of each reply in `trace.running`
    owners: Tensor  # the prompt of each running row

    def completions(self) -> Completions:
        return Completions(*self.trace.tables())


@dataclass
class ForkingReplies:
    """Draws several independent replies to each prompt. Replies that are equal so far run as one sequence."""

    rules: Rules
    uniforms: Tensor  # (prompts, replies, steps)
    myopic: bool = True  # Draw from p at the myopic temperature T, and not from p itself.
    on_policy: bool = False  # Draw from q_T instead.
    branches: int = field(init=False)

    def __post_init__(self) -> None:
        self.branches = self.uniforms.shape[1]

    def init(self, prompts: Prompts) -> Replies:
        count = len(prompts.input_ids)
        live = Pool.empty(count, self.branches)
        live.log_weights.zero_()
        trace = Trace.start(count * self.branches, self.uniforms.shape[2])
        return Replies(live, trace, trace.running // self.branches, torch.arange(count))

    def draw(self, log_proposal: Tensor, fractions: Tensor, rows: Tensor, places: Tensor, step: int) -> Tensor:
        """Draw a token for each running reply, whose random number is `fractions[rows, places]`."""
        return invert(log_proposal.exp().cumsum(-1), fractions)[rows, places]

    def step(self, state: Replies, prediction: Prediction) -> tuple[Replies, Extension]:
        live = state.live
        trace = state.trace
        device = prediction.log_p.device
        log_myopic, log_normalizers = temper(prediction.log_p, prediction.temperatures)
        log_proposal = log_myopic if self.myopic and not self.on_policy else prediction.log_q
        fractions = to_device(self.uniforms[state.owners, :, trace.steps], device)
        rows, places = to_device(torch.stack([state.rows, trace.running % self.branches]), device)
        drawn = self.draw(log_proposal, fractions, rows, places, trace.steps)
        divergences = torch.zeros_like(log_normalizers)
        if self.on_policy:
            divergences = log_myopic.sub_(log_proposal).mul_(log_proposal.exp()).sum(-1).neg_()
        scores = (prediction.log_p[rows, drawn], log_normalizers[rows], log_proposal[rows, drawn], divergences[rows])
        values = (drawn, rows, prediction.hidden[rows], *scores)

        tokens = drawn.cpu()  # the step's one wait for the device
        by_slot = torch.full(live.filled.shape, NO_TOKEN).masked_scatter(live.filled, tokens)
        live = live.extend(by_slot, live.log_weights, live.log_probs)
        ends = self.rules.ends(live, torch.arange(self.branches).expand_as(by_slot))
        going = ~ends[live.filled]
        size = log_proposal.shape[1]
        children, new_rows = (state.rows * size + tokens)[going].unique(return_inverse=True)
        parents = children // size
        after = Replies(live.only(~ends), trace.record(values, going), new_rows, state.owners[parents])
        return after, Extension(parents, children % size)


def sample_completions(
    p: Policy,
    prompts: Prompts,
    uniforms: Tensor,
    end_token_ids: Sequence[int],
    myopic: bool = True,
    q: Policy | None = None,
    should_stop: Callable[[Pool, Tensor], Tensor] | None = None,
) -> Completions:
    """Continue `prompts` by a token for each column of `uniforms`, which are the random numbers to draw with.

    Tokens come from `q` if it is given. Otherwise they come from p, at each prompt's temperature if `myopic` is set.
    `uniforms` is (prompts, steps), or (prompts, replies, steps) for several replies to each prompt.
    """
    uniforms = uniforms.reshape(len(uniforms), -1, uniforms.shape[-1])
    rules = Rules(uniforms.shape[2], end_token_ids, should_stop=should_stop)
    method = ForkingReplies(rules, uniforms, myopic, on_policy=q is not None)
    return decode(method, prompts, p, q).completions()


# ---- lhts_hf.backends.torch.length_costs ----

"""Measure the cost per token, mu_T, of the neutral length policy, on a few samples of the base model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


CALIBRATION_SAMPLES = 16
_STEPS = 32


@dataclass
class _AtTemperature:
    """Wraps a decoding method, so that it sees the predictions of p at a myopic temperature."""

    method: Method[Any]
    temperature: float

    def __post_init__(self) -> None:
        self.branches = self.method.branches

    def init(self, prompts: Prompts) -> Any:
        return self.method.init(prompts)

    def step(self, state: Any, prediction: Prediction) -> tuple[Any, Extension]:
        log_p = (prediction.log_p / self.temperature).log_softmax(-1)
        return self.method.step(state, prediction._replace(log_p=log_p, log_q=log_p))


def calibrate_costs(
    model: Model,
    prompts: Rows,
    grid: Sequence[float] = COST_GRID,
    count: int = CALIBRATION_SAMPLES,
    myopic: float = 1.0,
) -> CostTable:
    """Run `measure_costs` on a model in torch. The model is not changed."""
    run = partial(decode, p=model.reference())
    return measure_costs(run, prompts, model.config.context_length, model.end_token_ids, grid, count, myopic)


def measure_costs(
    run: Callable[[Method[Any], Prompts], Replies],
    prompts: Rows,
    context_length: int | None,
    end_token_ids: Sequence[int],
    grid: Sequence[float],
    count: int = CALIBRATION_SAMPLES,
    myopic: float = 1.0,
) -> CostTable:
    """Return the mean of log S per step under myopic sampling, at each temperature T of `grid`.

    S is the sum of p(token)^(1/T) over the vocabulary. `run` decodes with p, to which the myopic temperature `myopic`
    is applied first.
    """
    rows = torch.arange(count) % len(prompts.input_ids)
    longest = int(prompts.attention_mask.sum(1).max())
    steps = max(1, min(_STEPS, (context_length or longest + _STEPS) - longest))
    uniforms = torch.rand(count, steps, generator=torch.Generator().manual_seed(0))
    costs = []
    # Short prompts share one batch. Long ones take a batch for each temperature, to bound the cache.
    for part in torch.tensor(grid).split(len(grid) if longest <= 2 * _STEPS else 1):
        chosen = rows.repeat(len(part))
        temperatures = part.repeat_interleave(count)
        batch = Prompts(prompts.input_ids[chosen], prompts.attention_mask[chosen], temperatures)
        method = ForkingReplies(Rules(steps, end_token_ids), uniforms.repeat(len(part), 1)[:, None])
        samples = run(method if myopic == 1 else _AtTemperature(method, myopic), batch).completions()
        totals = samples.log_normalizers.view(len(part), -1).sum(1)
        costs += (totals / samples.live.view(len(part), -1).sum(1)).tolist()
    return {"temperatures": list(grid), "costs": costs}


def neutral_costs(model: Model, prompts: Rows, temperatures: Tensor, myopic: Tensor | float = 1.0) -> Tensor:
    """Return mu_T at each temperature, from the model's stored table, or else by calibrating on `prompts`.

    `myopic` is a myopic temperature that is applied to p first. It is one value, or one for each of `temperatures`.
    """
    myopic = torch.as_tensor(myopic).expand_as(temperatures)
    costs = torch.zeros_like(temperatures)
    for value in myopic.unique().tolist():
        own = myopic == value
        table = model.config.length_costs if value == 1 else None
        if table is None:
            table = calibrate_costs(model, prompts, grid_around(temperatures[own]), myopic=value)
        costs[own] = interpolate_costs(table, temperatures[own])
    return costs


# ---- lhts_hf.sampling.driver ----

"""The driver under both `LLM` and transformers' `generate`: it runs samplers, and says which tokens are final.

It works with token ids alone. The engine turns what it reports into text, and `generate` turns it into tensors.
"""

from dataclasses import dataclass, field

import torch



@dataclass(eq=False)
class Decoding:
    """One sampler's progress on a batch of prompts.

    Attributes:
        just_finished: the places of the prompts whose last draft ended in the latest step.
        final: if it streams, each prompt's first tokens that can no longer change. NO_TOKEN follows a reply's end.
        leaders: if it streams, for each prompt the id of an output that begins with those tokens.
    """

    run: Run[PoolState]
    sampler: Sampler
    streams: bool
    just_finished: list[int] = field(default_factory=list)
    final: list[list[int]] = field(init=False)
    leaders: list[int] = field(init=False)

    def __post_init__(self) -> None:
        count = len(self.run.start.prompts.input_ids)
        self.is_unfinished = torch.ones(count, dtype=torch.bool)
        self.final = [[] for _ in range(count)]
        self.leaders = [ROOT] * count

    def outputs(self, index: int) -> Pool:
        """Return the ended outputs of a finished prompt, with weights that sum to 1."""
        return self.run.state.ended.of_prompt(index).normalized()

    def take_step(self) -> None:
        """Note which prompts the latest step has finished, and which tokens it has made final."""
        is_unfinished = self.run.state.live.filled.any(1)
        self.just_finished = (self.is_unfinished & ~is_unfinished).nonzero()[:, 0].tolist()
        self.is_unfinished = is_unfinished
        if self.streams:
            self._extend_final()

    def _extend_final(self) -> None:
        """A token is final once all outputs that may yet become the reply have it."""
        start = min(map(len, self.final))
        ended = self.run.state.ended.since(start)
        if self.sampler.pick == "heaviest":  # an ended output keeps its weight, so only the best of them can win
            ended = ended.best(1)
        contenders = self.run.state.live.since(start).join(ended)
        leaders = contenders.best(1)
        self.leaders = leaders.ids[:, 0].tolist()
        counts = (contenders.agreed_steps() * leaders.filled[:, 0]).tolist()
        for final, tokens, count in zip(self.final, leaders.tokens[:, 0], counts, strict=True):
            final += tokens[len(final) - start : count].tolist()


class Driver:
    """Decodes any mix of batches, with one call of the predictor a step."""

    def __init__(self, predictor: Predictor) -> None:
        self.loop = DecodingLoop(predictor)
        self._decodings: dict[Run[PoolState], Decoding] = {}

    @property
    def is_busy(self) -> bool:
        return self.loop.is_busy

    def add(
        self, sampler: Sampler, method: Method[PoolState], prompts: Prompts, streams: bool = False, padding: int = 0
    ) -> Decoding:
        """Have `sampler`'s `method` start on `prompts` at the next step. `padding` is as in `Start`."""
        run = self.loop.add(method, prompts, sampler.reads, padding)
        self._decodings[run] = Decoding(run, sampler, streams)
        return self._decodings[run]

    def cancel(self, decoding: Decoding) -> None:
        self.loop.cancel(decoding.run)
        self._decodings.pop(decoding.run, None)

    def step(self) -> list[Decoding]:
        """Give every batch one step, and return them. One that has failed has its error in `run.error`."""
        decodings = [self._decodings[run] for run in self.loop.step()]
        for decoding in decodings:
            if decoding.run.error is None:
                decoding.take_step()
            if decoding.run.has_ended:
                self.cancel(decoding)
        return decodings


# ---- lhts_hf.hf.generation_particles ----

"""This runs particles and the search for transformers' `generate`, and returns their result in its form."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, LogitsProcessorList, MaxLengthCriteria
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput



@dataclass
class ParticleOutput(ModelOutput):
    """One row for each returned sequence. `particles` weighted by `log_weights` approximate the target.

    The search returns its best reply, and its weights are the softmax of worth. They are no weights of the target, so
    its `log_normalizer` is None.

    Args:
        sequences: (rows, length), one particle of each pool, drawn by weight.
        particles: (rows, num_particles, length), the whole final pool. No two are equal.
        log_weights: (rows, num_particles), normalised within each pool, and -inf for an empty slot.
        effective_sample_size: (rows,), of the final weights.
        log_normalizer: (rows,), the log of an unbiased estimate of Z. If stepwise, the sum of the costs.
        log_probs: (rows,), log p of the new tokens in `sequences`.
    """

    sequences: Tensor
    particles: Tensor | None = None
    log_weights: Tensor | None = None
    effective_sample_size: Tensor | None = None
    log_normalizer: Tensor | None = None
    log_probs: Tensor | None = None


class _StreamerFeed:
    """Gives a streamer each final token once, a column at a time."""

    def __init__(self, streamer: BaseStreamer, pad_token_id: int) -> None:
        self.streamer = streamer
        self.pad_token_id = pad_token_id
        self.sent = 0

    def send(self, columns: Tensor) -> None:
        """Send the next tokens of every row, (rows, any number)."""
        for column in columns.T:
            self.streamer.put(column.masked_fill(column == NO_TOKEN, self.pad_token_id))
            self.sent += 1

    def send_final(self, decoding: Decoding) -> None:
        """Send the columns that have become final in every row."""
        count = min(map(len, decoding.final))
        self.send(torch.tensor([tokens[self.sent : count] for tokens in decoding.final], dtype=torch.long))


@dataclass
class ParticleCall:
    """A decoding method for `generate(custom_generate=...)`, which has built the processors for K rows a sequence."""

    rows: Rows  # the prompts with their start tokens
    temperatures: Tensor
    params: ResolvedParams
    streamer: BaseStreamer | None
    myopic: Tensor  # the ordinary temperature of each prompt

    def __call__(
        self,
        model: Model,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: list[Criterion],
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> Tensor | ParticleOutput:
        given = input_ids[:: self.params.branches]
        sources = torch.arange(len(self.temperatures)).repeat_interleave(len(given) // len(self.temperatures))
        prompts = self.rows.at(self.temperatures).take(sources)
        myopic = self.myopic.cpu()[sources]
        limit = min(rule.max_length for rule in stopping_criteria if isinstance(rule, MaxLengthCriteria))
        ends = [
            t for rule in stopping_criteria if isinstance(rule, EosTokenCriteria) for t in rule.eos_token_id.tolist()
        ]
        others = [rule for rule in stopping_criteria if type(rule) not in (MaxLengthCriteria, EosTokenCriteria)]
        pad_token_id = next(
            t for t in (generation_config.pad_token_id, *ends, *model.config.empty_prompt, 0) if t is not None
        )
        stream = None if self.streamer is None else _StreamerFeed(self.streamer, pad_token_id)
        rules = Rules(
            limit - given.shape[1],
            ends,
            process=ProcessorsOnSlots(given, logits_processor) if logits_processor else None,
            should_stop=CriteriaOnSlots(given, others) if others else None,
            length_costs=self._costs(model, prompts.temperatures.cpu(), myopic),
            streams=stream is not None,
        )
        method = cast(DistinctParticles | Search, self.params.method(rules))
        if isinstance(method, DistinctParticles):
            method = replace(method, temperature=myopic)
        if stream is not None:
            stream.streamer.put(given.cpu())
        pool, winners, log_normalizer = method.result(self._decode(model, method, prompts, stream))
        tokens = winners.tokens[:, 0]
        if not generation_config.return_dict_in_generate:
            tokens = tokens[:, (tokens != NO_TOKEN).any(0)]
        if stream is not None:
            stream.send(tokens[:, stream.sent :])
            stream.streamer.end()

        def after_prompts(new: Tensor) -> Tensor:
            new = new.masked_fill(new == NO_TOKEN, pad_token_id).to(given.device)
            return torch.cat([given[:, None].expand(-1, new.shape[1], -1), new], 2)

        sequences = after_prompts(tokens[:, None])[:, 0]
        if not generation_config.return_dict_in_generate:
            return sequences
        sizes = 1 / (2 * pool.log_weights).exp().sum(1)
        figures = (
            None if part is None else part.float().to(given.device)
            for part in (pool.log_weights, sizes, log_normalizer, winners.log_probs[:, 0])
        )
        return ParticleOutput(sequences, after_prompts(pool.tokens), *figures)

    def _decode(self, model: Model, method: Method[Any], prompts: Prompts, stream: _StreamerFeed | None) -> Any:
        """Run the driver until all prompts have finished, and return the method's last state."""
        p = model.reference()
        q = model.policy() if self.params.kind.reads == "both" else None
        driver = Driver(TorchPredictor(p, q))
        decoding = driver.add(self.params.kind, method, prompts, streams=stream is not None)
        with evaluation_mode(p.network), evaluation_mode((q or p).network):
            while driver.step():
                if decoding.run.error is not None:
                    raise decoding.run.error
                if stream is not None and driver.is_busy:
                    stream.send_final(decoding)
        return decoding.run.state

    def _costs(self, model: Model, temperatures: Tensor, myopic: Tensor) -> Tensor | None:
        if self.params.length_policy == "neutral":
            return neutral_costs(model, self.rows, temperatures, myopic)
        return torch.zeros_like(temperatures) if self.params.length_policy == "exact" else None


# ---- lhts_hf.hf.logits_processors ----

"""The myopic temperature, and the wrappers that hide the prefix's column from the caller's objects."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import LogitsProcessor, StoppingCriteria
from transformers.generation import BaseStreamer



class LHTSLogitsProcessor(LogitsProcessor):
    """A transformers logits processor for the ordinary, myopic temperature, which can differ from row to row.

    `LHTSForCausalLM.generate` builds one from its `temperature`. It cannot set the long horizon temperature, because a
    processor sees only the scores of one step. That needs a trained model or particles.

    Args:
        myopic_temperature: One temperature for all rows, or one for each. The scores are divided by it, and 0 makes a
            row greedy. With beams or `num_return_sequences`, each copy of a row gets that row's temperature.

    Example:
        >>> import torch
        >>> from lhts_hf import LHTSLogitsProcessor
        >>> processor = LHTSLogitsProcessor([0.5, 0])
        >>> processor(torch.tensor([[0], [0]]), torch.tensor([[1.0, 2.0], [1.0, 2.0]])).tolist()
        [[2.0, 4.0], [-inf, 2.0]]
    """

    def __init__(self, myopic_temperature: Temperature = 1.0) -> None:
        self.temperatures = as_temperatures(myopic_temperature, "temperature", allow_zero=True)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        repeats, rest = divmod(len(scores), len(self.temperatures))  # beams and return sequences repeat each row
        if rest:
            raise ValueError(
                f"`temperature` has {len(self.temperatures)} values for {len(scores)} rows. "
                "Give one number, or one per row."
            )
        temperatures = to_device(self.temperatures.repeat_interleave(repeats)[:, None], scores.device)
        greedy = temperatures == 0
        scores = scores / temperatures.masked_fill(greedy, 1)
        if (self.temperatures == 0).any():
            losers = torch.arange(scores.shape[1], device=scores.device) != scores.argmax(1, keepdim=True)
            scores = scores.masked_fill(greedy & losers, -torch.inf)
        return scores


class WithoutPrefix(LogitsProcessor, StoppingCriteria):
    """Shows a logits processor or a stopping criterion the ids without their first column."""

    def __init__(self, inner: Callable[..., Tensor]) -> None:
        self.inner = inner
        if hasattr(inner, "eos_token_id"):  # `generate` pads finished rows only if a criterion has this
            self.eos_token_id = inner.eos_token_id

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.inner(input_ids[:, 1:], scores)


class StreamerWithoutPrefix:
    """Drops the first column from the prompt, which is the first thing that a streamer is given."""

    def __init__(self, inner: BaseStreamer) -> None:
        self.inner = inner
        self.started = False

    def put(self, value: Tensor) -> None:
        self.inner.put(value if self.started else value[:, 1:])
        self.started = True

    def end(self) -> None:
        self.inner.end()


# ---- lhts_hf.hf.generation ----

"""This gives transformers' `generate` both temperatures, and hides the temperature prefix from its caller."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    StoppingCriteriaList,
    StopStringCriteria,
)


_DEFAULT_NEW_TOKENS = 20  # as in transformers
_UNCACHED_INPUTS = ("attention_mask", "position_ids", "use_cache", "output_hidden_states", "output_attentions")
OWN_OPTIONS = ("long_horizon_temperature", "num_particles", "length_policy", "neutral_repeats", "length_bonus")


class GenerateCall(NamedTuple):
    """What `forward` and the processors need to know about the running `generate` call."""

    policy: Policy
    caller_mask: Tensor | None  # if a column was added for the prefix, the mask without it


def sampling_defaults(base: GenerationConfig) -> GenerationConfig:
    """Return the base model's generation config, changed to sample from the whole of q_T."""
    config = copy.deepcopy(base)
    for name in ("top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "repetition_penalty"):
        setattr(config, name, None)
    # The temperature is set because `pipeline` would otherwise choose 0.7.
    vars(config).update(do_sample=True, top_k=0, temperature=1.0, _from_model_config=False)
    return config


def _length_options(options: Options, own_max_length: bool, rows: Rows, limit: int | None, shift: int) -> Options:
    """Check that the output fits the context, and return the length options for prompts with `shift` more columns."""
    longest = int(rows.attention_mask.sum(1).max())
    width = rows.input_ids.shape[1] - rows.shift
    new_tokens = options.get("max_new_tokens")
    max_length = options.get("max_length")
    changed = {"min_length": options["min_length"] + shift} if options.get("min_length") else {}
    if new_tokens is None:
        new_tokens = _DEFAULT_NEW_TOKENS if max_length is None else max_length - width
        if limit is not None and not own_max_length:  # a default length gives way to the context
            new_tokens = min(new_tokens, max(1, limit - longest))
        changed["max_length"] = width + shift + new_tokens
    check_context(longest + new_tokens, limit, "Shorten the prompt, or lower `max_new_tokens` or `max_length`.")
    return changed


def _resolve(config: LHTSConfig, options: Options, rows: int) -> tuple[ResolvedParams, Tensor, Tensor]:
    """Return the settings that a call decodes with, and each row's long horizon and ordinary temperature.

    All rows share one sampler. So where they differ, a row whose temperature is not 1 stands for all in the choice.
    """
    given = options.get("temperature")
    myopic = as_temperatures(1.0 if given is None else given, "temperature", rows, allow_zero=True)
    if options.get("do_sample") is False:
        myopic = torch.zeros_like(myopic)
    settings: dict[str, Any] = {name: options.get(name) for name in OWN_OPTIONS}
    temperatures = None
    if (given := settings["long_horizon_temperature"]) is not None:
        temperatures = as_temperatures(given, "long_horizon_temperature", rows)
        settings["long_horizon_temperature"] = _first_other_than_one(temperatures)
    params = SamplingParams(temperature=_first_other_than_one(myopic), **settings).resolved(config)
    if temperatures is None:
        temperatures = torch.full((rows,), params.long_horizon_temperature)
    return params, temperatures, myopic


def _first_other_than_one(temperatures: Tensor) -> float:
    return next((value for value in temperatures.tolist() if value != 1), 1.0)


def _hide_prefix(output: Any, width: int) -> Any:
    """Drop the added column from what `generate` returns. `width` is that of the prompt with the column."""
    if isinstance(output, Tensor):
        return output[:, 1:]
    output["sequences"] = output["sequences"][:, 1:]
    for name, first_key in (("hidden_states", 0), ("attentions", 1)):
        if output.get(name):
            output[name] = tuple(
                tuple(part[..., int(part.shape[-2] == width + step) :, first_key:] for part in layers)
                for step, layers in enumerate(output[name])
            )
    return output


class LHTSGenerationMixin(GenerationMixin):
    config: LHTSConfig
    generation_config: GenerationConfig
    language_model: Network

    def policy(self) -> Policy:
        raise NotImplementedError

    def resolve_temperatures(self, value: Temperature | None, rows: int) -> Tensor:
        """Return the T at which to score each row: `value`, else that of the generation config, else 1."""
        if value is None:
            value = getattr(self.generation_config, "long_horizon_temperature", None)
        return as_temperatures(1.0 if value is None else value, "long_horizon_temperature", rows)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        *,
        long_horizon_temperature: Temperature | None = None,
        temperature: Temperature | None = None,
        num_particles: int | None = None,
        length_policy: str | None = None,
        neutral_repeats: int | None = None,
        length_bonus: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Generate as transformers does, but with both temperatures. By default it samples, with no top-k.

        The sampler and T are chosen by the same rule as in `LLM`.

        Args:
            inputs: The prompts' token ids, padded on the left. They can also be given as `input_ids`.
            generation_config: Settings that take the place of the model's own, as in transformers.
            logits_processor: More logits processors. Under particles, the tokens that they rule out leave the target,
                and the weights undo any softer change. `LLM` takes a `reward` for that.
            stopping_criteria: More stopping criteria, as in transformers.
            long_horizon_temperature: The T of the target p^(1/T), as one value or one for each row. On an untrained
                model, a T other than 1 runs particles. The default is the field of that name in the generation config.
                Without one, it is 0.25 for particles, and 0.5, held within the trained range, for a trained model.
            temperature: The ordinary temperature, as one value or one for each row. It acts on top of q_T, and
                particles apply it to p first. At 0, or with `do_sample=False`, sampling becomes greedy decoding, and
                particles become the search.
            num_particles: Sample the target itself, with this many particles for each returned sequence. With
                `return_dict_in_generate=True`, the result also holds their weights and the estimate of log Z.
            length_policy: How particles weigh outputs of different lengths: "stepwise", "neutral" or "exact". The
                default is the model's own policy, and "stepwise" if it is untrained.
            neutral_repeats: Particles get no bonus for what follows a repeated n-gram of this size. The default is 2
                for tokens of words, more for a small alphabet, and 0 under the exact policy.
            length_bonus: The nats that the search adds to an output's worth for each new token. The default is 0.3.
            kwargs: Any other option of transformers' `generate`, such as `attention_mask` and `max_new_tokens`.

        Returns:
            The prompts' token ids followed by the new ones, or a `ModelOutput` with `return_dict_in_generate=True`.

        Example:
            >>> from transformers import AutoTokenizer
            >>> from lhts_hf import LHTSForCausalLM
            >>> model = LHTSForCausalLM.from_base("openai-community/gpt2")
            >>> inputs = AutoTokenizer.from_pretrained("openai-community/gpt2")("It is", return_tensors="pt")
            >>> output = model.generate(**inputs, long_horizon_temperature=0.5, num_particles=4, max_new_tokens=4)
            >>> len(output)
            1
        """
        if "past_key_values" in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        named = (long_horizon_temperature, num_particles, length_policy, neutral_repeats, length_bonus, temperature)
        own = {k: v for k, v in vars(generation_config).items() if v is not None} if generation_config else {}
        own.update(kwargs, logits_processor=logits_processor)
        own.update({k: v for k, v in zip((*OWN_OPTIONS, "temperature"), named, strict=True) if v is not None})
        options = {**vars(self.generation_config), **own}
        check_options(options)
        if (options.get("num_beams") or 1) > 1 and "do_sample" not in own:  # sampling is our default, not the caller's
            options["do_sample"] = False
        input_ids, mask = self._prompt(inputs, kwargs, options)
        rows = add_start_tokens(input_ids, mask, self.config.start_token_id)
        limit = self.config.context_length
        if is_harness_call(stopping_criteria):
            limit = limit and limit + 1  # it fills the context, which fits, as the last token is never read
            sampling = {**options, "do_sample": True, "temperature": options.get("temperature") or 1.0}
            if _resolve(self.config, sampling, len(mask))[0].kind.has_particles:  # most tasks ask for greedy decoding
                options = sampling
        params, temperatures, myopic = _resolve(self.config, options, len(mask))
        temperatures = temperatures.to(mask.device)
        has_pools = params.kind.is_wide
        shift = 0 if has_pools else rows.shift  # particles add the prefix's column themselves
        changed = _length_options(options, own.get("max_length") is not None, rows, limit, shift)
        changed["temperature"] = 1.0
        cached_slots(kwargs.get("cache"), temperatures)
        copies = options.get("num_return_sequences") or 1
        policy = self.policy()
        processors = list(logits_processor or [])

        if not has_pools:
            check_plain_options(own)
            check_inputs(self.language_model, rows.attention_mask, kwargs.get("cache") is not None)
            if not traits_of(self.language_model).caches:
                changed["use_cache"] = False
            warn_about_training(self.config, temperatures)
            policy.merged = merged_weights(self.language_model, temperatures)
            kwargs.update(attention_mask=rows.attention_mask, _temperatures=temperatures)
            kwargs["_call"] = GenerateCall(policy, mask if shift else None)
            if options.get("do_sample") is False or ((myopic == 0).all() and copies == 1):
                changed["do_sample"] = False
            elif options.get("do_sample") and (myopic != 1).any():
                processors.append(LHTSLogitsProcessor(myopic))
        else:
            check_particle_options(options, myopic)
            size = params.branches
            check_room(policy, len(mask) * copies, size)
            changed["num_return_sequences"] = copies * size
            processors = [p if size == 1 or is_stateless(p) else RefusingRowState(p, size) for p in processors]
            changed["do_sample"] = True  # or transformers would refuse a row for each particle
            streamer = kwargs.pop("streamer", None)
            kwargs["custom_generate"] = ParticleCall(rows, temperatures, params, streamer, myopic)
            kwargs["attention_mask"] = mask
            # transformers drops the tokenizer on its way to a custom method, and would then refuse stop strings.
            if options.get("stop_strings") and kwargs.get("tokenizer") is not None:
                stop = StopStringCriteria(kwargs["tokenizer"], options["stop_strings"])
                stopping_criteria = StoppingCriteriaList([*(stopping_criteria or []), stop])
                changed["stop_strings"] = None

        if shift:
            stopping_criteria = StoppingCriteriaList(map(WithoutPrefix, stopping_criteria or []))
            if kwargs.get("streamer") is not None:
                kwargs["streamer"] = StreamerWithoutPrefix(kwargs["streamer"])
        if generation_config is None:
            kwargs.update(changed)
        else:  # transformers wants options in the config or in keywords, not in both
            generation_config = copy.deepcopy(generation_config)
            vars(generation_config).update(changed)
            kwargs = {name: value for name, value in kwargs.items() if name not in changed}
        input_ids = pad(input_ids, (shift, 0), value=self.config.start_token_id)
        output = super().generate(
            input_ids, generation_config, LogitsProcessorList(processors), stopping_criteria, **kwargs
        )
        for cache in (kwargs.get("cache"), getattr(output, "cache", None)):
            mark_cache(cache, rows.added, temperatures)
        return _hide_prefix(output, input_ids.shape[1]) if shift else output

    def _prompt(self, inputs: Tensor | None, kwargs: Options, options: Options) -> tuple[Tensor, Tensor]:
        """Take the prompt's ids and mask out of `kwargs`, filling in what is missing as transformers does."""
        input_ids = kwargs.pop("input_ids", None)
        mask = kwargs.pop("attention_mask", None)
        if inputs is not None and input_ids is not None:
            raise ValueError("Give the prompt once: as the first argument or as `input_ids`.")
        input_ids = inputs if input_ids is None else input_ids
        if input_ids is None:
            input_ids = torch.tensor([self.config.empty_prompt])
            mask = None
        input_ids = input_ids.to(self.policy().device, torch.long)  # a tokenizer makes float ids of an empty prompt
        if mask is None:
            pad_token_id = options.get("pad_token_id")
            ends = options.get("eos_token_id")
            others = [None, *self.config.empty_prompt, *(ends if isinstance(ends, list) else [ends])]
            mask = torch.ones_like(input_ids) if pad_token_id in others else input_ids != pad_token_id
        mask = mask.to(input_ids)
        if mask.ndim == 2 and mask.shape[1] and (mask.any(1) & (mask[:, -1] == 0)).any():
            raise ValueError('The prompts are padded on the right. Tokenize them with `padding_side="left"`.')
        check_position_ids(kwargs.pop("position_ids", None), mask)
        if self.config.start_token_id is None:
            return fill_empty_prompts(input_ids, mask, self.config.empty_prompt)
        return input_ids, mask

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> Options:
        own = {name: kwargs.pop(name, None) for name in ("_call", "_temperatures")}  # some families drop unknown names
        if not traits_of(self.language_model).caches:
            return {"input_ids": input_ids, **{name: kwargs.get(name) for name in _UNCACHED_INPUTS}, **own}
        policy = own["_call"].policy if own["_call"] else self.policy()
        inputs = policy.prepare_inputs(input_ids, **kwargs)
        if inputs.get("position_ids") is None and kwargs.get("position_ids") is not None:
            inputs["position_ids"] = kwargs["position_ids"][:, -inputs["input_ids"].shape[1] :]
        return {**inputs, **own}

    def _supports_default_dynamic_cache(self) -> bool:  # type: ignore[override]
        return self.language_model._supports_default_dynamic_cache()  # type: ignore[misc]

    def _get_logits_processor(  # type: ignore[override]
        self, generation_config: GenerationConfig, **kwargs: Any
    ) -> LogitsProcessorList:
        """Build the processors for the caller's layout, so that penalties never count the prefix.

        transformers has no public hook between building its processors and running them.
        """
        call = (kwargs.get("model_kwargs") or {}).get("_call")
        if call is None or call.caller_mask is None:
            return super()._get_logits_processor(generation_config, **kwargs)  # type: ignore[misc]
        config = copy.copy(generation_config)
        config.max_length -= 1
        config.min_length = max((config.min_length or 0) - 1, 0)
        mask = call.caller_mask.repeat_interleave(max(config.num_beams, config.num_return_sequences), 0)
        kwargs["input_ids_seq_length"] -= 1
        kwargs["encoder_input_ids"] = kwargs["encoder_input_ids"][:, 1:]
        kwargs["model_kwargs"] = {"attention_mask": None if mask.all() else mask}
        processors = super()._get_logits_processor(config, **kwargs)  # type: ignore[misc]
        return LogitsProcessorList([WithoutPrefix(processors)] if processors else [])


# ---- lhts_hf.hf.shipped_code ----

"""The one code file that a checkpoint ships, so that it loads with `trust_remote_code=True` where lhts_hf is missing.

The file is `hf/modeling.py` and every module of ours that this imports, joined in the order of their imports. So those
modules share one namespace. They must not define the same name, and they import each other as `from .x import y`.
"""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

CODE_NAME = "modeling.py"
AUTO_MAP = {"AutoConfig": "modeling.LHTSConfig", "AutoModelForCausalLM": "modeling.LHTSForCausalLM"}
_PREAMBLE = '''"""An LHTS model: its configuration, its samplers, and how it is loaded and saved.

This file is generated from the modules of lhts_hf, which are named below. Change those, and not this.
"""
'''


def _without_own_imports(module: str, package_folder: Path) -> tuple[str, list[str]]:
    """Return a module's source without its relative imports, and the modules that those name."""
    source = package_folder.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text(encoding="utf-8")
    lines = source.splitlines(keepends=True)
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom) and node.level]
    imports.sort(key=lambda node: node.lineno)
    for node in reversed(imports):
        if node.col_offset or not node.module or any(name.asname not in (None, name.name) for name in node.names):
            raise ImportError(f"{module}, line {node.lineno}: shipped code needs a top-level `from .x import y`.")
        del lines[node.lineno - 1 : node.end_lineno]
    package = module.rpartition(".")[0]
    return "".join(lines), [resolve_name("." * node.level + str(node.module), package) for node in imports]


def shipped_modules() -> dict[str, str]:
    """Return the source of each shipped module by its name, each after those that it imports."""
    joined: dict[str, str] = {}

    def add(module: str) -> None:
        if module not in joined:
            source, imported = _without_own_imports(module, Path(__file__).parents[1])
            for other in imported:
                add(other)
            joined[module] = source

    add("lhts_hf.model.configuration")  # first, since it checks the version of transformers
    add("lhts_hf.hf.modeling")
    return joined


@cache
def shipped_code() -> str:
    """Return the text of a checkpoint's `modeling.py`."""
    if Path(__file__).name == CODE_NAME:  # this is that file, and its model is being saved again
        return Path(__file__).read_text(encoding="utf-8")
    sections = [f"# ---- {module} ----\n\n{source}" for module, source in shipped_modules().items()]
    return "\n\n".join([_PREAMBLE, *sections])


# ---- lhts_hf.hf.checkpoints ----

"""Saving and loading full and adapter checkpoints. docs/checkpoints.md describes the format."""

import copy
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitInfo
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file


_AUTO_CLASS_OPTIONS = ("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "code_revision")


def is_trained_by_adapter(name: str) -> bool:
    """Return whether an adapter checkpoint holds this entry of the state dict."""
    return is_adapter_weight(name) or not name.startswith("language_model.")


@contextmanager
def saving_on_any_rank(model: nn.Module) -> Iterator[None]:
    """Let this process write the model's weights. transformers would leave a second machine's checkpoint without."""
    vars(model)["should_save_on_this_rank"] = lambda is_main_process: is_main_process
    try:
        yield
    finally:
        del vars(model)["should_save_on_this_rank"]


def read_config(name: str | os.PathLike[str], **kwargs: Any) -> dict[str, Any]:
    """Return what any model's config.json holds, or {} if it has none."""
    refuse_other_engines(name)
    with explaining_damage(name):
        return {**PreTrainedConfig.get_config_dict(name, **kwargs)[0]}


def _reference_placement(device_map: DeviceMap, offload_folder: str | None) -> Origin:
    """Return the options that place a full finetune's p like its q, without overwriting q's offloaded weights."""
    folder = offload_folder and os.path.join(offload_folder, REFERENCE_FOLDER)
    return {"device_map": inner_device_map(device_map, "language_model"), "offload_folder": folder}


class LHTSPreTrainedModel(PreTrainedModel):
    """The part of `LHTSForCausalLM` that loads, saves and uploads."""

    config_class = LHTSConfig
    config: LHTSConfig
    language_model: Network
    origin: Origin  # where the checkpoint was loaded from. After `from_base`, only how to reach the Hub.
    base_adapter: UserAdapter | None  # the user's own adapter, which is part of p
    _reference: Network | None

    def reference(self) -> Policy:
        raise NotImplementedError

    def set_reference(self, network: Network | None) -> None:
        raise NotImplementedError

    def has_reference(self) -> bool:
        """Return whether p is at hand or named. A full finetune may have been published without it."""
        if self.config.kind != "full" or self._reference is not None or self.config.base_model_name_or_path:
            return True
        return holds_reference(self.origin)

    def input_folders(self) -> list[Path]:
        """Return the local folders that this model was read from, which saving must not harm."""
        names = [self.config.base_model_name_or_path or "", self.base_adapter and self.base_adapter.name]
        for network in filter(None, (self.language_model, self._reference)):
            names += folders_of(network)
        found = [Path(name).absolute() for name in names if name and os.path.isdir(name)]
        own = Path(self.origin.get("name", ""), self.origin.get("subfolder", ""))
        others = [path for path in dict.fromkeys(found) if path not in (own, own / REFERENCE_FOLDER)]
        return [*others, own] if own.is_absolute() else others

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        ref_model: ModelOrName | None = None,
        **kwargs: Any,
    ) -> Any:
        """Load a full or an adapter checkpoint from a folder or the Hub, with the usual options.

        Args:
            pretrained_model_name_or_path: The checkpoint's folder or Hub id.
            ref_model: The base model, loaded or by name, if it is no longer where the checkpoint says.
            kwargs: The options of transformers' `from_pretrained`. `long_horizon_temperature`, `num_particles`,
                `length_policy` and `neutral_repeats` set the loaded model's defaults, for programs such as
                lm-evaluation-harness that pass options only here.
        """
        name = os.fspath(pretrained_model_name_or_path)
        access = location_options(kwargs)
        config = kwargs.pop("config", None)
        # A given config may be an instance of another copy of this code.
        saved = config.to_dict() if isinstance(config, PreTrainedConfig) else read_config(config or name, **access)
        if saved.get("model_type") != LHTSConfig.model_type:
            raise ValueError(
                f"{name} is not an LHTS checkpoint. To wrap a stock model, use `LHTSForCausalLM.from_base`."
            )
        config = LHTSConfig.from_dict(saved)
        for key in [key for key in kwargs if key in LHTSConfig.__annotations__ or key == "use_cache"]:
            setattr(config, key, kwargs.pop(key))
        defaults = {key: kwargs.pop(key) for key in OWN_OPTIONS if key in kwargs}
        as_temperatures(defaults.get("long_horizon_temperature", 1), "long_horizon_temperature", 1)
        wants_report = kwargs.pop("output_loading_info", False)
        adapter = None
        if config.base_adapter is not None:
            adapter = load_user_adapter(name, **inside(access, BASE_ADAPTER_FOLDER))
        with explaining_damage(name), bars_if_slow():
            if config.kind != "adapter":
                kwargs.update(config=config, output_loading_info=True, use_safetensors=True)
                loaded: Any = super().from_pretrained(name, **kwargs)
                model, report = loaded
                if adapter is not None and config.kind == "untrained":
                    attach_updates(model.language_model, load_updates(name, **inside(access, BASE_ADAPTER_FOLDER)))
                    set_adapter_of(model.language_model, adapter)
            else:
                model, report = cls._from_adapter(name, config, access, adapter, ref_model, kwargs)
        if report["missing_keys"] or report["unexpected_keys"]:
            wrong = sorted({*report["missing_keys"], *report["unexpected_keys"]})
            raise damaged(name, f"its weights do not match its config, at {wrong[:3]}")
        vars(model.generation_config).update(defaults)
        model.base_adapter = adapter
        model.origin = {"name": os.path.abspath(name) if os.path.isdir(name) else name, **access}
        if config.kind == "full" and hasattr(model, "hf_device_map"):
            model.origin["placement"] = _reference_placement(model.hf_device_map, kwargs.get("offload_folder"))
        keep_4bit_layout(model)
        examine(model.language_model)
        if ref_model is not None and config.kind == "full":
            model.set_reference(
                load_base(config, model.origin, adapter, ref_model, **model.origin.get("placement", {}))
            )
        return (model, report) if wants_report else model

    @classmethod
    def _from_adapter(
        cls,
        name: str,
        config: LHTSConfig,
        access: Origin,
        adapter: UserAdapter | None,
        ref_model: ModelOrName | None,
        kwargs: dict[str, Any],
    ) -> tuple[Self, dict[str, list[str]]]:
        weights = load_file(str(cached_file(name, SAFE_WEIGHTS_NAME, **access)))
        generation_config = kwargs.pop("generation_config", None) or GenerationConfig.from_pretrained(name, **access)
        own = (*ACCESS_OPTIONS, *_AUTO_CLASS_OPTIONS, "revision", "subfolder")
        options = {key: value for key, value in kwargs.items() if key not in own}
        base = load_base(config, {"name": name, **access}, adapter, ref_model, config=config.text_config, **options)
        config.text_config = base.config
        config.name_or_path = name
        config._attn_implementation = base.config._attn_implementation
        model = cls(config, copy.deepcopy(base) if base is ref_model else base)
        model.generation_config = generation_config
        result = model.load_state_dict(weights, strict=False)
        missing = [key for key in result.missing_keys if is_trained_by_adapter(key)]
        return model.eval(), {"missing_keys": missing, "unexpected_keys": result.unexpected_keys}

    @bars_if_slow()
    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the model with its code and its card. Any adapter of the user's is saved too, and p if it has no name.

        An LHTS checkpoint in the folder is replaced, once the new one is whole. Any other model is refused, and so is
        a file of the user's that has the name of one of ours.

        Args:
            save_directory: The folder, which is made if it is missing.
            is_main_process: Whether this process writes. Pass False in the other processes of a distributed run.
            state_dict: The weights to save in place of the model's own, as when they were gathered from shards.
            push_to_hub: This is refused. Call `push_to_hub`.
            kwargs: Other options of transformers' `save_pretrained`, such as `max_shard_size`.
        """
        if push_to_hub:
            raise ValueError("`save_pretrained(push_to_hub=True)` is not supported. Call `model.push_to_hub`.")
        if not is_main_process:
            return
        check_reloadable(self.language_model)
        with protecting(self.input_folders()), staged(Path(save_directory)) as scratch:
            self._write_files(scratch, dict(self.state_dict() if state_dict is None else state_dict), **kwargs)

    def _write_files(self, folder: Path, state_dict: dict[str, Tensor], **kwargs: Any) -> None:
        stores_reference = self.config.base_model_name_or_path is None and self.has_reference()
        if stores_reference and self.config.kind != "untrained":
            reference = self.reference().network
            with saving_on_any_rank(reference):
                reference.save_pretrained(folder / REFERENCE_FOLDER, state_dict=base_weights(reference))
        if self.base_adapter is not None:
            self.base_adapter.save(folder / BASE_ADAPTER_FOLDER, self.config.base_model_name_or_path)
            if stores_reference or self.config.kind == "untrained":
                network = self.reference().network if self.config.kind == "full" else self.language_model
                save_updates(frozen_updates(network), folder / BASE_ADAPTER_FOLDER)
        if self.config.kind == "adapter":
            state_dict = {key: value for key, value in state_dict.items() if is_trained_by_adapter(key)}
            kwargs = {"save_original_format": False}  # one file, under the names that `_from_adapter` loads
        # Not left to `register_for_auto_class`, which would copy the file of a subclass, such as FSDP's.
        self.config.auto_map = dict(AUTO_MAP)
        self.config.format_version = FORMAT_VERSION
        (folder / CODE_NAME).write_text(shipped_code(), encoding="utf-8")
        self._copy_plots(folder)
        (folder / CARD_NAME).write_text(render_card(self.config, self.generation_config), encoding="utf-8")
        with saving_on_any_rank(self):
            super().save_pretrained(folder, state_dict=state_dict, **kwargs)

    def _copy_plots(self, folder: Path) -> None:
        """Bring along the card's picture. If that is out of reach, the card goes without it, and the save goes on."""
        card = self.config.card or {}
        if card.get("plots"):
            try:
                found = cached_file(self.origin.get("name", ""), CARD_PLOTS, **location_options(self.origin))
            except (OSError, ValueError):
                found = None
            if found is None:
                del card["plots"]
            else:
                shutil.copyfile(found, folder / CARD_PLOTS)

    def push_to_hub(  # type: ignore[override]
        self,
        repo_id: str,
        *,
        include_base: bool = False,
        max_shard_size: int | str = "50GB",
        tags: str | list[str] | None = None,
        **kwargs: Any,
    ) -> CommitInfo:
        """Upload the model with its code, its card and any tokenizer that it knows, in one commit.

        Args:
            repo_id: The repository, as NAMESPACE/NAME.
            include_base: Also upload the base model's weights. An adapter whose base has no Hub id needs this.
            max_shard_size: The largest file of weights.
            tags: More tags for the card.
            kwargs: `private`, `token`, and the options of `HfApi.create_commit`, such as `commit_message`.
        """
        require_token(repo_id, kwargs.get("token"))
        if not include_base:
            check_works_without_base(self.config)
        tags = [tags] if isinstance(tags, str) else tags or []
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if (tokenizer := own_tokenizer(self)) is not None:
                save_portable_tokenizer(tokenizer, folder)
            copy_card(Path(self.origin.get("name") or folder), folder)
            save_copy(self, folder, include_base, tags, max_shard_size=max_shard_size)
            return upload(release_of(folder, include_base), repo_id, **kwargs)


def own_tokenizer(model: LHTSPreTrainedModel) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer saved with the model's checkpoint, else with the user's adapter, else with the base model.

    It is None if there is none, or if the adapter may have added tokens that the base model's tokenizer lacks.
    """
    access = access_options(model.origin)
    adapter = model.base_adapter
    saved = find_tokenizer((model.origin.get("name"), model.origin.get("revision")), **access)
    if own := saved or (adapter and adapter.tokenizer):
        return own
    of_base = find_tokenizer((model.config.base_model_name_or_path, model.config.base_model_revision), **access)
    may_lack_tokens = of_base and adapter and adapter.embedding_rows(model.language_model) > len(of_base)
    return None if may_lack_tokens else of_base


def embed_base(model: LHTSPreTrainedModel) -> None:
    """From now on save p inside the checkpoint, which then names no other model's folder or revision."""
    config = model.config
    if config.kind == "full":
        model.reference()  # loads p while its name is known
    if base := hub_base(config):
        config.card = {**(config.card or {}), "base_model": base}
    config.base_model_name_or_path = None
    config.base_model_revision = None


def save_copy(
    model: LHTSPreTrainedModel, folder: Path, with_base: bool = False, tags: list[str] | None = None, **kwargs: Any
) -> None:
    """Save a copy for other people, with more tags and perhaps its base model. The model is left as it was."""
    config = model.config
    kept = {key: getattr(config, key) for key in ("base_model_name_or_path", "base_model_revision", "card")}
    try:
        if with_base:
            embed_base(model)
        if tags := [*(tags or []), *(model.model_tags or [])]:
            card = config.card or {}
            config.card = {**card, "tags": [*card.get("tags", []), *tags]}
        model.save_pretrained(folder, **kwargs)
    finally:
        config.update(kept)


# ---- lhts_hf.hf.modeling ----

"""A causal language model conditioned on a long horizon temperature."""

import copy
import os
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, Cache, PreTrainedTokenizerBase
from transformers.modeling_outputs import CausalLMOutputWithPast



class LHTSForCausalLM(LHTSPreTrainedModel, LHTSGenerationMixin):
    """A causal language model that takes a long horizon temperature T.

    It wraps a base model p. The wrapped model, q_T, is trained toward the distribution that is proportional to
    p(x)^(1/T) over whole outputs x. Make an untrained one with `from_base`, or load a checkpoint with
    `from_pretrained`. The constructor is what those two call.

    Args:
        config: The settings that a checkpoint stores.
        language_model: The causal LM to wrap. By default one with random weights is built from `config.text_config`.

    Attributes:
        language_model: The wrapped transformers model, with any adapter inside it. If it is called directly, the
            adapter and the temperature prefix are off.
        temperature_prefix: The learned vector that is added to the first token's embedding, scaled by 1 - T.
        lookahead: The learned term that is added before the output layer, scaled by 1 - T, or None.
        base_adapter: The peft adapter that is part of p, or None.
        origin: Where the checkpoint was loaded from, and the options for reaching the Hub. It is never saved.

    Example:
        >>> from transformers import AutoTokenizer
        >>> from lhts_hf import LHTSForCausalLM
        >>> model = LHTSForCausalLM.from_base("openai-community/gpt2")
        >>> inputs = AutoTokenizer.from_pretrained("openai-community/gpt2")("Once", return_tensors="pt")
        >>> output = model.generate(**inputs, long_horizon_temperature=0.5, num_particles=4, max_new_tokens=3)
        >>> len(output)
        1
    """

    supports_gradient_checkpointing = True
    _keep_in_fp32_modules_strict = ("temperature_prefix", "lookahead")  # type: ignore[assignment]
    # The wrapped model checks these for itself.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: LHTSConfig, language_model: Network | None = None) -> None:
        super().__init__(config)
        if language_model is None:
            language_model = AutoModelForCausalLM.from_config(config.text_config)
        else:
            for module in language_model.modules():  # or `post_init` would redraw those made by hand
                vars(module)["_is_hf_initialized"] = True
        self.language_model = language_model
        self.temperature_prefix = TemperaturePrefix(self.get_input_embeddings().weight.shape[1])
        self.temperature_prefix.to(execution_device(self.get_input_embeddings()))
        self._hook_embeddings()
        self.lookahead: Lookahead | None = None
        self.origin = {}
        self.base_adapter = adapter_of(language_model)
        self._separable = False
        self.set_reference(None)
        self.post_init()
        if hasattr(language_model, "hf_device_map"):  # so that `pipeline` and accelerate leave it where it is
            self.hf_device_map = language_model.hf_device_map
        if config.adapter is not None:
            inject_adapter(language_model, config.adapter)
        if config.lookahead_rank:
            self.add_lookahead(config.lookahead_rank)

    @classmethod
    def from_base(
        cls, base_model: ModelOrName, *, myopic_skip: bool = True, start_token_id: int | None = None, **kwargs: Any
    ) -> Self:
        """Wrap a causal LM as an untrained LHTS model.

        With `myopic_skip`, the result at a long horizon temperature T is exactly the base model at the myopic
        (per-token) temperature T. Train it with `LHTSTrainer`, or sample it with `num_particles`, to do better.

        Args:
            base_model: The Hub id or folder of a causal LM or of a peft adapter, or a loaded model. A loaded causal LM
                is wrapped and not copied, and a `PeftModel` is copied.
            myopic_skip: Whether to divide the logits by T, so that training only has to learn how a token affects
                the later ones.
            start_token_id: A token to put before every sequence, which then carries the temperature prefix, as in the
                paper. By default no token is added, and each sequence's own first token carries the prefix.
            **kwargs: Options for `AutoModelForCausalLM.from_pretrained`, such as `dtype` or `revision`. They apply
                only if `base_model` is a name.

        Returns:
            The model, in evaluation mode.

        Raises:
            ValueError: If the model is not a causal LM that can take a temperature prefix.

        Example:
            >>> from lhts_hf import LHTSForCausalLM
            >>> model = LHTSForCausalLM.from_base("openai-community/gpt2", dtype="float32")
            >>> model.config.kind
            'untrained'
        """
        if isinstance(base_model, str | os.PathLike):
            network, name, revision = load_causal_lm(os.fspath(base_model), **kwargs)
            network = as_plain_model(network)
        elif kwargs:
            raise ValueError(f"{sorted(kwargs)} apply only when the base model is given by name. Remove them.")
        else:
            network = as_plain_model(base_model)
            name = getattr(base_model, "name_or_path", "")
            revision = None
        check_start_token(network, start_token_id)
        config = LHTSConfig(
            text_config=network.config,
            start_token_id=start_token_id,
            myopic_skip=myopic_skip,
            base_model_name_or_path=name or None,
            base_model_revision=revision,
        )
        model = cls(config, network)
        check_wrapped(model.policy())
        examine(network)
        model.origin = access_options(kwargs)
        model.generation_config = sampling_defaults(network.generation_config)
        tokenizer = None
        if model.base_adapter is not None:
            config.base_adapter = model.base_adapter.record
            tokenizer = model.base_adapter.tokenizer
            kwargs.pop("subfolder", None)  # it was the adapter's
        model.follow_tokenizer(tokenizer or base_tokenizer(config, kwargs))
        return model.eval()

    def follow_tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Set the token that stands for an empty prompt, and add any end tokens that the generation config lacks.

        `from_base` does this with the base model's own tokenizer.

        Args:
            tokenizer: The tokenizer whose special tokens and chat template are read. With None only the configs are.
        """
        self.config.empty_prompt_token_id = empty_prompt_token(self.language_model, tokenizer)
        if tokenizer is not None and (tokenizer.chat_template or not self.end_token_ids):
            ends = with_turn_ends(self.end_token_ids, tokenizer, len(self.get_input_embeddings().weight))
            if ends != self.end_token_ids:
                self.generation_config.eos_token_id = ends

    def train(self, mode: bool = True) -> Self:
        """Switch between training and evaluation. Training frees the merged weights that decoding may have kept.

        Args:
            mode: Whether to train.
        """
        if mode:
            forget_merged(self.language_model)
        return super().train(mode)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, TemperaturePrefix | Lookahead):
            module.reset_parameters()

    def get_input_embeddings(self) -> nn.Embedding:
        """Return the wrapped model's embedding layer."""
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Linear:
        """Return the wrapped model's output layer."""
        return self.language_model.get_output_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """Resize the vocabulary of an untrained model, and return its new embedding layer.

        Args:
            *args: The arguments of transformers' `resize_token_embeddings`, of which the first is the new size.
            **kwargs: Its keyword arguments.

        Raises:
            ValueError: If the model has been prepared for training, since resizing would change p.
        """
        if self.config.kind != "untrained":
            raise ValueError(
                "`resize_token_embeddings` would change the reference that this model is trained against. "
                "Resize before making the trainer."
            )
        self.config.length_costs = None
        embeddings = self.language_model.resize_token_embeddings(*args, **kwargs)
        self._hook_embeddings()
        return embeddings

    def _hook_embeddings(self) -> None:
        """Make the embedding layer add the prefix. A network that is wrapped twice gets one hook."""
        layer = self.get_input_embeddings()
        if add_prefix not in layer._forward_hooks.values():
            layer.register_forward_hook(add_prefix)

    def add_lookahead(self, rank: int) -> None:
        """Add the learned term before the output layer, which starts at zero. `LHTSTrainer` calls this itself.

        Args:
            rank: The rank of the term's linear map.
        """
        layer = self.get_output_embeddings()
        self.lookahead = Lookahead(layer.in_features, rank, self.config.lookahead_is_linear).to(execution_device(layer))
        self.config.lookahead_rank = rank

    def set_reference(self, network: Network | None) -> None:
        """Give a full finetune its base model p, which is kept apart from the trained weights.

        Args:
            network: The frozen base model. With None it is loaded by its stored name when it is next needed.
        """
        vars(self)["_reference"] = network  # not a submodule, so that it is never trained, wrapped or saved as q

    def reference(self) -> Policy:
        """Return the frozen base model p, on this model's devices. A full finetune loads it on first use."""
        if not self._separable:
            check_separable(self.language_model)
            examine(self.language_model)
            self._separable = True
        if self.config.kind != "full":
            return Policy(self.language_model)
        network = self._reference
        if network is None:
            options = {"dtype": self.language_model.dtype, "config": copy.deepcopy(self.config.text_config)}
            network = load_base(
                self.config, self.origin, self.base_adapter, **options, **self.origin.get("placement", {})
            )
            self.set_reference(network.requires_grad_(False))
        if len(set(getattr(network, "hf_device_map", {}).values())) < 2 and not is_offloaded(network):
            nn.Module.to(network, self.policy().device)
        examine(network)
        return Policy(network.eval())

    def policy(self) -> Policy:
        """Return q_T in the form that the samplers and the trainer run."""
        config = self.config
        parts = (self.temperature_prefix, self.lookahead, config.myopic_skip, config.start_token_id)
        return Policy(self.language_model, *parts, config.is_base_at_one)

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens that end a reply, from the generation config."""
        return token_ids(self.generation_config.eos_token_id, self.language_model)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        long_horizon_temperature: Temperature | None = None,
        return_dict: bool | None = None,
        _temperatures: Tensor | None = None,
        _call: GenerateCall | None = None,
        _loss: Callable[[Policy], object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Compute the logits of q_T, which are aligned with `input_ids` as a stock model's are.

        The arguments that begin with an underscore are set by `generate` and by the trainer.

        Args:
            input_ids: The token ids, (batch, length).
            attention_mask: This is 1 for a token and 0 for padding. With a `cache` it covers the cached tokens too.
            position_ids: The tokens' positions, which by default are counted from the mask. Packed sequences and
                other custom positions are refused, because each sequence needs its own temperature prefix.
            cache: A KV cache that an earlier call returned, for the same sequences and temperatures.
            labels: The targets of a plain cross-entropy loss under q_T. `LHTSTrainer` computes the LHTS loss.
            logits_to_keep: How many of the last positions get logits, or a tensor of positions. 0 means all.
            long_horizon_temperature: T, as one value or one for each sequence. The default is that of `generate`.
            return_dict: If this is False, the result is a tuple.
            **kwargs: Options for the wrapped model, such as `use_cache` or `output_hidden_states`. `inputs_embeds`
                and `token_type_ids` are refused.

        Returns:
            A `CausalLMOutputWithPast`, whose `logits` are float32, (batch, length, vocabulary).

        Example:
            At T = 1 the model is its base model.

            >>> import torch
            >>> from lhts_hf import LHTSForCausalLM
            >>> model = LHTSForCausalLM.from_base("openai-community/gpt2")
            >>> ids = torch.tensor([[5, 6, 7]])
            >>> logits = model(ids, long_horizon_temperature=1.0).logits
            >>> torch.allclose(logits, model.language_model(ids).logits, atol=1e-4)
            True
        """
        if _loss is not None:  # the trainer's loss runs here, where DDP, FSDP and autocast have their hooks
            return _loss(self.policy())
        for name in ("inputs_embeds", "token_type_ids"):
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"`{name}` cannot be used with a temperature prefix. Pass `input_ids` alone.")
        if input_ids is None:
            raise ValueError("Pass `input_ids`.")
        if _call is not None and _temperatures is not None and position_ids is not None:
            # `generate` has added any start tokens already.
            inputs = {"attention_mask": attention_mask, "cache": cache, **kwargs}
            return _call.policy.predict(input_ids, position_ids, _temperatures, logits_to_keep, **inputs)

        cache = kwargs.pop("past_key_values", cache)
        width = input_ids.shape[-1]
        temperatures = self.resolve_temperatures(long_horizon_temperature, len(input_ids)).to(input_ids.device)
        is_bare = all(part is None for part in (attention_mask, position_ids, cache, labels, return_dict, *kwargs))
        only_scores = is_bare and isinstance(logits_to_keep, int) and not (logits_to_keep or torch.is_grad_enabled())
        if (
            only_scores
            and width == self.config.context_length
            and add_start_tokens(input_ids, None, self.config.start_token_id).shift
        ):
            return self._score_full_context(input_ids, temperatures)
        input_ids, mask, added = self._place_slots(input_ids, attention_mask, position_ids, cache, temperatures)
        check_inputs(self.language_model, mask, cache is not None)
        check_context(int(mask.sum(1).max()), self.config.context_length, "Shorten the input.")
        shift = input_ids.shape[1] - width
        if isinstance(logits_to_keep, int):
            logits_to_keep = min(logits_to_keep or width, width)
        else:
            logits_to_keep = logits_to_keep % width + shift
        loss_options = {key: kwargs.pop(key) for key in ("num_items_in_batch", "shift_labels") if key in kwargs}
        positions = positions_of(mask)[:, -input_ids.shape[1] :]
        inputs = {"attention_mask": mask_if_padded(mask), "cache": cache, **kwargs}
        output = self.policy().predict(input_ids, positions, temperatures, logits_to_keep, **inputs)
        mark_cache(output.cache, added, temperatures)

        parts = dict(output)
        if output.hidden_states:
            parts["hidden_states"] = tuple(layer[:, shift:] for layer in output.hidden_states)
        if output.attentions:
            parts["attentions"] = tuple(layer[..., shift:, int(added.any()) :] for layer in output.attentions)
        if labels is not None:
            parts["loss"] = self.loss_function(output.logits, labels, output["logits"].shape[-1], **loss_options)
        output = CausalLMOutputWithPast(**parts)
        return output.to_tuple() if return_dict is False else output

    def _score_full_context(self, input_ids: Tensor, temperatures: Tensor) -> CausalLMOutputWithPast:
        """Score rows that leave the start token no position, as lm-evaluation-harness sends them, in two passes."""
        warnings.warn(
            "These rows fill the context, and the temperature prefix needs a position, so the last token's logits do "
            f"not see the first token. Rows of up to {input_ids.shape[1] - 1} tokens avoid that, and a second pass.",
            stacklevel=2,
        )
        earlier = self.forward(input_ids[:, :-1], long_horizon_temperature=temperatures).logits
        last = self.forward(input_ids[:, 1:], long_horizon_temperature=temperatures, logits_to_keep=1).logits
        return CausalLMOutputWithPast(logits=torch.cat([earlier, last], 1))

    def _place_slots(
        self,
        input_ids: Tensor,
        mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        temperatures: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new ids and the whole mask, both with any start tokens, and the rows that were given one."""
        added = cached_slots(cache, temperatures)
        if cache is None or added is None:
            rows = add_start_tokens(input_ids, mask, self.config.start_token_id)
            check_position_ids(position_ids, torch.ones_like(input_ids) if mask is None else mask)
            return rows
        shape = (len(input_ids), int(cache.get_seq_length()) - int(added.any()) + input_ids.shape[1])
        mask = input_ids.new_ones(shape) if mask is None else mask.long()
        if mask.shape != shape:
            raise ValueError(f"`attention_mask` must cover the cached and the new tokens, with the shape {shape}.")
        check_position_ids(position_ids, mask)
        return input_ids, unmask_slots(mask, added), added


if __name__.startswith("lhts_hf."):  # a checkpoint's copy of this code is found through its `auto_map`
    AutoConfig.register(LHTSConfig.model_type, LHTSConfig, exist_ok=True)
    AutoModelForCausalLM.register(LHTSConfig, LHTSForCausalLM, exist_ok=True)
