"""Graph passes. Each leaves the graph's values as they were, to rounding."""

import importlib
from collections.abc import Iterable

import torch
from torch import fx

GENERAL = ("tidy", "fold_zeros", "share", "merge_products")
# Chosen by measurement on a CPU, so other devices do without.
CPU = ("weight_gradients", "thin_convolutions", "channels_last", "inline_products")

disabled: set[str] = set()  # For the benchmark that shows what each pass, or "norms", gains.


def run(names: Iterable[str], module: fx.GraphModule) -> None:
    for name in names:
        if name not in disabled:
            importlib.import_module(f"{__name__}.{name}").run(module)
    module.recompile()


def for_device(device: torch.device) -> tuple[str, ...]:
    return CPU if device.type == "cpu" else ()
