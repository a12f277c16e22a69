"""What the families share: argument checks, and class conditioning.

The checks read shapes and dtypes only, so they cost nothing in a traced step.
"""

from collections.abc import Sequence
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgan.errors import InputError


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def check_counts(least: int, **counts: int) -> None:
    for name, value in counts.items():
        if not _is_count(value, least):
            raise InputError(f"`{name}` must be an integer of at least {least}, not {value!r}.")


def checked_shape(shape: int | Sequence[int], name: str = "shape") -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not sizes or not all(_is_count(size, 1) for size in sizes):
        raise InputError(f"`{name}` must hold positive integers, such as (1, 28, 28), not {shape!r}.")
    return tuple(int(size) for size in sizes)


def check_batch(net: nn.Module, name: str, batch: Tensor, shape: Sequence[int]) -> None:
    if tuple(batch.shape[1:]) != tuple(shape):
        raise InputError(
            f"This {type(net).__name__} takes {name} of shape (N, {', '.join(map(str, shape))}), but got "
            f"{tuple(batch.shape)}. Reshape the {name}, or build the net for their shape."
        )


def check_labels(net: nn.Module, labels: Tensor | None, classes: int, batch: Tensor) -> None:
    name = type(net).__name__
    if labels is None:
        if classes:
            raise InputError(
                f"This {name} has {classes} classes, but got no labels. Pass them, or use classes=0."
            )
    elif not classes:
        raise InputError(f"This {name} got labels, but has no classes. Build it with classes=<their number>.")
    elif labels.dtype not in (torch.int64, torch.int32) or labels.shape != batch.shape[:1]:
        raise InputError(
            f"Labels must be int64 class indices of shape ({batch.shape[0]},), not {labels.dtype} of shape "
            f"{tuple(labels.shape)}. Convert with .long(), or with .argmax(1) if they are one-hot."
        )


class LabelledLatents(nn.Module):
    """(N, latent_size) -> (N, self.size): the latents, and their label's embedding if there are classes."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.size = 2 * latent_size if classes else latent_size
        self.embedding = nn.Embedding(classes, latent_size) if classes else None

    def forward(self, latents: Tensor, labels: Tensor | None) -> Tensor:
        if self.embedding is None:
            return latents
        return torch.cat([latents, self.embedding(labels)], dim=1)


class ProjectionHead(nn.Module):
    """(N, features) -> (N, outputs): a linear score plus the inner product with the label's embedding."""

    def __init__(self, features: int, outputs: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, outputs)
        self.embedding = nn.Embedding(classes, features) if classes else None
        if self.embedding is not None:
            # As nn.Linear does, so that neither term drowns the other.
            nn.init.uniform_(self.embedding.weight, -(features**-0.5), features**-0.5)

    def forward(self, features: Tensor, labels: Tensor | None) -> Tensor:
        scores = self.linear(features)
        if self.embedding is None:
            return scores
        return scores + (self.embedding(labels) * features).sum(1, keepdim=True)


def check_images(net: nn.Module, images: Tensor, channels: int) -> None:
    if images.ndim != 4 or images.shape[1] != channels:
        raise InputError(
            f"This {type(net).__name__} takes images of shape (N, {channels}, H, W), but got "
            f"{tuple(images.shape)}. Put the channels first, or build the net for their number."
        )


def padded(images: Tensor, multiple: int) -> Tensor:
    """With their edges repeated, up to a multiple of `multiple`."""
    # In this form an export can prove that each halving is exact, and so leaves the sizes free.
    height, width = ((side + multiple - 1) // multiple * multiple for side in images.shape[2:])
    return _resized(images, height, width, "replicate")


def cropped(images: Tensor, like: Tensor) -> Tensor:
    return _resized(images, like.shape[2], like.shape[3], "constant")


def _resized(images: Tensor, height: int, width: int, mode: str) -> Tensor:
    below, right = height - images.shape[2], width - images.shape[3]
    if type(below) is int and type(right) is int and not below and not right:  # An export's are symbols.
        return images
    return F.pad(images, (0, right, 0, below), mode)
