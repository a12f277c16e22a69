"""A generator and a critic that suit a shape of data."""

from collections.abc import Sequence

from torch import nn

from funcgan.nets._checks import checked_shape
from funcgan.nets._dcgan import DCGANCritic, DCGANGenerator
from funcgan.nets._mlp import MLPCritic, MLPGenerator


def default_pair(
    shape: Sequence[int], latent_size: int = 64, *, width: int | None = None, classes: int = 0
) -> tuple[nn.Module, nn.Module]:
    """A DCGAN, 32 wide by default, for images with sides of 16 or more; otherwise MLPs, 256 wide."""
    shape = checked_shape(shape)
    if len(shape) == 3 and min(shape[1:]) >= 16:
        width = 32 if width is None else width
        return (
            DCGANGenerator(shape, latent_size, width=width, classes=classes),
            DCGANCritic(shape, width=width, classes=classes),
        )
    width = 256 if width is None else width
    # A table's extremes are at -1 and 1, which tanh could never reach.
    return (
        MLPGenerator(shape, latent_size, width=width, classes=classes, tanh=len(shape) > 1),
        MLPCritic(shape, width=width, classes=classes),
    )
