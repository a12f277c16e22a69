"""Checks that a batch is what a generator recipe expects. They run once for each shape."""

from typing import Any

import torch
from torch import Tensor

from funcgan import Context, Latents
from funcgan.errors import InputError

_FAR_OUTSIDE_TANH = 10.0  # Standardised data reaches about 5; raw pixels reach 16 or 255.
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Clone", "ToCopy", "Slice")


def split_labels(batch: Any, classes: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    if len(parts) == (2 if classes else 1) and all(isinstance(part, Tensor) for part in parts):
        return parts[0], tuple(parts[1:])
    if classes:
        raise InputError(f"With classes={classes}, a batch is the pair (samples, labels).")
    raise InputError(
        f"This recipe's batch is one tensor of samples, not a {type(batch).__name__} of {len(batch or ())}. "
        "Pass the samples alone, or give the recipe classes= to train on (samples, labels)."
    )


def check_labels(labels: Tensor, count: int, classes: int) -> None:
    if labels.dtype != torch.int64 or labels.shape != (count,):
        raise InputError(
            f"Labels must be torch.int64 of shape ({count},), not {labels.dtype} {tuple(labels.shape)}."
        )
    values = labels.cpu().numpy()
    if values.min() < 0 or values.max() >= classes:
        raise InputError(
            f"Labels run from {values.min()} to {values.max()}, but {classes} classes mean "
            f"0 to {classes - 1}."
        )


def _ends_in_tanh(outputs: Tensor) -> bool:
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Tanh")


def check_against_generator(ctx: Context, real: Tensor, labels: tuple[Tensor, ...], latents: Latents) -> None:
    if real.dtype != ctx.dtype:
        hint = " Scale pixels too: batch / 127.5 - 1." if real.dtype == torch.uint8 else ""
        raise InputError(
            f"The batch is {real.dtype} and the nets are {ctx.dtype}. Use batch.to({ctx.dtype}).{hint}"
        )
    if real.ndim == 0:
        raise InputError("The batch is a scalar. Give it a first axis over samples.")
    for given in labels:
        check_labels(given, len(real), latents.classes)
    # In eval mode: ranks may meet a new shape at different steps, so nothing here may synchronise.
    generator = ctx.net("generator", training=False)
    with torch.enable_grad():
        fake = generator(latents.draw(ctx.key(), len(real), ctx.dtype).requires_grad_(), *labels)
    if not isinstance(fake, Tensor):
        raise InputError(
            f"The generator returns a {type(fake).__name__}, not a tensor. "
            "Say which output is the sample with funcgan.pick(generator, index_or_key)."
        )
    if fake.shape != real.shape:
        raise InputError(
            f"The batch has shape {tuple(real.shape)}, but the generator makes {tuple(fake.shape)}. "
            "Reshape or resize the data to match; images are (N, C, H, W)."
        )
    values = real.detach().float().cpu().numpy()
    if _ends_in_tanh(fake) and abs(values).max() > _FAR_OUTSIDE_TANH:
        raise InputError(
            f"The batch runs from {values.min():g} to {values.max():g}, but the generator ends in tanh "
            "and makes -1 to 1. Scale the data to [-1, 1]: for 0..255 pixels, batch / 127.5 - 1."
        )
