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
