"""Generators and critics, as ordinary `nn.Module`s that are cheap to differentiate twice."""

from funcgan.nets._convolutional import DCGANCritic, DCGANGenerator, default_pair, lenet
from funcgan.nets._mlp import MLPCritic, MLPGenerator, mlp
from funcgan.nets._style import StyleCritic, StyleGenerator, StyleMapping, StyleSynthesis

__all__ = [
    "DCGANCritic",
    "DCGANGenerator",
    "MLPCritic",
    "MLPGenerator",
    "StyleCritic",
    "StyleGenerator",
    "StyleMapping",
    "StyleSynthesis",
    "default_pair",
    "lenet",
    "mlp",
]
