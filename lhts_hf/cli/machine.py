"""What this machine is good at."""

import ctypes
import platform
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks. By default each large tensor is mapped afresh, at a page fault every 4 kB."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def load_for_inference(name: str, dtype: str | None) -> tuple[Any, Any]:
    """A checkpoint or a stock model on the best device, and its tokenizer."""
    from ..lm.loading import load_model
    from ..lm.tokenizers_by_name import own_tokenizer

    device = best_device()
    if device.type == "cpu":
        reuse_freed_memory()
    model = load_model(name, dtype=dtype or ("float32" if device.type == "cpu" else "auto"))
    return model.to(device), own_tokenizer(model)
