"""The precision in which networks train. They are stored, and they act, in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


def mixed_precision(device: torch.device) -> torch.autocast:
    """Products in bfloat16, on a processor that has instructions for it."""
    return torch.autocast("cpu", torch.bfloat16, enabled=device.type == "cpu" and _has_bfloat16())


@contextmanager
def fast_products(allowed: bool = True) -> Iterator[None]:
    """Lets torch trade digits for speed in float32 products. On AMD it then uses oneDNN in place of
    MKL, at twice the rate.

    oneDNN compiles a kernel for each new shape, at a cost of a millisecond and half a megabyte.
    """
    onednn: Any = torch.backends.mkldnn
    products = onednn.matmul
    before = products.fp32_precision
    products.fp32_precision = "bf16" if allowed and _has_bfloat16() else "ieee"
    try:
        yield
    finally:
        products.fp32_precision = before


@cache
def _has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
