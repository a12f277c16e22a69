"""Graph passes. Each leaves the graph's values as they were, to rounding."""

import importlib
from collections.abc import Iterable

import torch
from torch import fx

from funcgan._compiler.passes import layouts

GENERAL = ("tidy", "fold_zeros", "share", "merge_products")
CPU = (
    "weight_gradients",
    "pointwise_convolutions",
    "thin_convolutions",
    "channels_last",
    "inline_convolutions",
    "inline_products",
    "hoist",
)
CUDA: tuple[str, ...] = ()  # None has been measured on a GPU; benchmarks/gpu.py tries them.

disabled: set[str] = set()  # For the benchmark that shows what each pass gains.


def run(names: Iterable[str], module: fx.GraphModule) -> None:
    """The pass "tidy" must have run before any other pass."""
    if layouts.reads_strides(module):
        return
    with layouts.kept(module):
        for name in names:
            if name not in disabled:
                importlib.import_module(f"{__name__}.{name}").run(module)
    module.recompile()


def for_device(device: torch.device) -> tuple[str, ...]:
    return {"cpu": CPU, "cuda": CUDA}.get(device.type, ())
