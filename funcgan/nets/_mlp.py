"""Fully connected nets, for tables and tiny images."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from funcgan.errors import InputError
from funcgan.nets._parts import (
    LabelledLatents,
    ProjectionHead,
    check_batch,
    check_counts,
    check_labels,
    checked_shape,
)
from funcgan.nets._spec import recorded

Layer = nn.Module | Callable[[], nn.Module]

_leaky_relu = partial(nn.LeakyReLU, 0.2)


def _fresh(layer: Layer) -> nn.Module:
    if isinstance(layer, nn.Module):
        return copy.deepcopy(layer)
    advice = f"Expected a module or its class, such as nn.Tanh() or nn.Tanh, not {layer!r}."
    try:
        made = layer()
    except TypeError as error:
        raise InputError(advice) from error
    if not isinstance(made, nn.Module):
        raise InputError(advice)
    return made


def mlp(
    sizes: Sequence[int],
    *,
    activation: Layer = _leaky_relu,
    batch_norm: bool = False,
    final: Layer | None = None,
) -> nn.Sequential:
    """Linear layers from (N, sizes[0]) to (N, sizes[-1]).

    Args:
        sizes: The width of the input, of each hidden layer and of the output.
        activation: Follows each hidden layer: a module, which is copied, or a function that makes one. By
            default LeakyReLU(0.2).
        batch_norm: Put BatchNorm before each activation.
        final: Follows the last layer. It is given as `activation` is.
    """
    sizes = checked_shape(sizes, "sizes")
    if len(sizes) < 2:
        raise InputError(f"`sizes` needs an input and an output size, such as (2, 64, 1), but is {sizes}.")
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(_fresh(activation))
    layers.append(nn.Linear(sizes[-2], sizes[-1]))
    if final is not None:
        layers.append(_fresh(final))
    return nn.Sequential(*layers)


class MLPGenerator(nn.Module):
    """Latents (N, latent_size) and labels (N,) -> samples (N, *shape), through `depth` hidden layers.

    Args:
        shape: The shape of one sample.
        latent_size: The length of a latent vector.
        width: Units in each hidden layer.
        depth: The number of hidden layers.
        classes: The number of classes to condition on, or 0 for none.
        tanh: End in tanh, for data in [-1, 1]. Otherwise the output is unbounded.
    """

    @recorded
    def __init__(
        self,
        shape: int | Sequence[int],
        latent_size: int = 64,
        *,
        width: int = 256,
        depth: int = 2,
        classes: int = 0,
        tanh: bool = True,
    ) -> None:
        super().__init__()
        check_counts(1, latent_size=latent_size, width=width, depth=depth)
        check_counts(0, classes=classes)
        self.shape, self.latent_size, self.classes = checked_shape(shape), latent_size, classes
        self.inputs = LabelledLatents(latent_size, classes)
        sizes = [self.inputs.size, *[width] * depth, math.prod(self.shape)]
        self.layers = mlp(sizes, final=nn.Tanh if tanh else None)

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        """Samples (N, *shape).

        Args:
            latents: Noise (N, latent_size).
            labels: int64 classes (N,), if and only if the net has classes.
        """
        check_batch(self, "latents", latents, (self.latent_size,))
        check_labels(self, labels, self.classes, latents)
        return self.layers(self.inputs(latents, labels)).unflatten(1, self.shape)


class MLPCritic(nn.Module):
    """Samples (N, *shape) and labels (N,) -> scores (N, outputs), through `depth` hidden layers.

    Args:
        shape: The shape of one sample.
        width: Units in each hidden layer.
        depth: The number of hidden layers.
        classes: The number of classes to condition on, or 0 for none.
        outputs: Scores for each sample.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        width: int = 256,
        depth: int = 2,
        classes: int = 0,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        check_counts(1, width=width, depth=depth, outputs=outputs)
        check_counts(0, classes=classes)
        self.shape, self.classes = checked_shape(shape), classes
        self.layers = mlp([math.prod(self.shape), *[width] * depth], final=_leaky_relu)
        self.head = ProjectionHead(width, outputs, classes)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """Scores (N, outputs), where higher means more real.

        Args:
            images: Samples (N, *shape).
            labels: int64 classes (N,), if and only if the net has classes.
        """
        check_batch(self, "samples", images, self.shape)
        check_labels(self, labels, self.classes, images)
        return self.head(self.layers(images.flatten(1)), labels)
