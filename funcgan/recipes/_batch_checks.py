"""Checks that a batch and the nets are what a recipe expects. They run once for each shape of batch."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor

from funcgan import Context, Latents, losses
from funcgan.errors import FuncganWarning, InputError

_FAR_OUTSIDE_TANH = 10.0  # Standardised data reaches about 5; raw pixels reach 16 or 255.
_RESHAPES = (
    "View",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Permute",
    "Transpose",
    "Clone",
    "ToCopy",
    "Slice",
    "Select",
    "UnsafeView",
    "Mean",
)


def split_labels(batch: Any, classes: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Without classes, labels are left aside. A second tensor of the samples' shape is not taken for them."""
    parts = [part for part in batch if part is not None] if isinstance(batch, tuple | list) else [batch]
    if parts and isinstance(parts[0], Tensor):
        if not classes and all(getattr(part, "shape", None) != parts[0].shape for part in parts[1:]):
            return parts[0], ()
        if classes and len(parts) == 2 and isinstance(parts[1], Tensor):
            return parts[0], (parts[1],)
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


def _ends_in(activation: str, outputs: Tensor) -> bool:
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(activation)


def check_samples(ctx: Context, real: Tensor) -> None:
    if real.dtype != ctx.dtype:
        hint = " Scale pixels too: batch / 127.5 - 1." if real.dtype == torch.uint8 else ""
        raise InputError(
            f"The batch is {real.dtype} and the nets are {ctx.dtype}. Use batch.to({ctx.dtype}).{hint}"
        )
    if real.ndim == 0:
        raise InputError("The batch is a scalar. Give it a first axis over samples.")


def check_against_generator(ctx: Context, real: Tensor, labels: tuple[Tensor, ...], latents: Latents) -> None:
    check_samples(ctx, real)
    for given in labels:
        check_labels(given, len(real), latents.classes)
    # In eval mode: ranks may meet a new shape at different steps, so nothing here may synchronise.
    generator = ctx.net("generator", training=False)
    with torch.enable_grad():
        fake = generator(latents.draw(ctx.key(), len(real), ctx.dtype).requires_grad_(), *labels)
    check_alike(real, as_samples("generator", fake))


def as_samples(name: str, outputs: Any) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise InputError(
            f"The {name} returns a {type(outputs).__name__}, not a tensor. "
            f"Say which output is the sample with funcgan.pick({name}, index_or_key)."
        )
    return outputs


def check_alike(real: Tensor, fake: Tensor, name: str = "generator") -> None:
    """`fake` needs its autograd history, which shows the net's last activation."""
    if fake.shape != real.shape:
        raise InputError(
            f"The batch has shape {tuple(real.shape)}, but the {name} makes {tuple(fake.shape)}. "
            "Reshape or resize the data to match; images are (N, C, H, W)."
        )
    values = real.detach().float().cpu().numpy()
    if _ends_in("Tanh", fake) and abs(values).max() > _FAR_OUTSIDE_TANH:
        raise InputError(
            f"The batch runs from {values.min():g} to {values.max():g}, but the {name} ends in tanh "
            "and makes -1 to 1. Scale the data to [-1, 1]: for 0..255 pixels, batch / 127.5 - 1."
        )


def warn_of_sigmoid(
    ctx: Context, loss: losses.Loss, inputs: Tensor, *labels: Tensor, name: str = "critic"
) -> None:
    if not loss.takes_logits or not inputs.is_floating_point():
        return
    with contextlib.suppress(InputError), torch.enable_grad():  # The step itself reports a critic that fails.
        scores = ctx.net(name, training=False)(inputs.detach().requires_grad_(), *labels)
        if any(_ends_in("Sigmoid", part) for part in losses.scores_and_features(scores)[0]):
            warnings.warn(
                f"The {name} ends in a sigmoid, but this loss takes logits, so it will barely learn. "
                "Remove the sigmoid.",
                FuncganWarning,
                stacklevel=2,
            )


def warn_of_reversal(ctx: Context, name: str, inputs: Any) -> None:
    """A net whose output falls along its own gradient has a gradient-reversal layer in it."""
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        return
    net, inputs = ctx.net(name, training=False), inputs.detach().requires_grad_()
    with contextlib.suppress(InputError, RuntimeError), torch.enable_grad():
        outputs = net(inputs)
        if not isinstance(outputs, Tensor):
            return
        probe = ctx.normal(*outputs.shape)
        (gradient,) = torch.autograd.grad((outputs * probe).sum(), inputs)
        move = gradient * (inputs.detach().norm() / gradient.norm())
        rises = (
            ((net(inputs + size * move) - net(inputs - size * move)) * probe).sum() for size in (0.01, 0.05)
        )
        if all(rise < 0 for rise in rises):
            warnings.warn(
                f"Net {name!r} reverses its gradient, and this recipe flips that sign itself, so the encoder "
                "will train backwards. Remove the gradient-reversal layer.",
                FuncganWarning,
                stacklevel=2,
            )
