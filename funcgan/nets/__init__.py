"""Generators and critics, as ordinary `nn.Module`s that are cheap to differentiate twice."""

from funcgan.nets._choice import default_pair
from funcgan.nets._dcgan import DCGANCritic, DCGANGenerator
from funcgan.nets._lenet import lenet
from funcgan.nets._mlp import MLPCritic, MLPGenerator, mlp
from funcgan.nets._style_critic import StyleCritic
from funcgan.nets._style_generator import StyleGenerator
from funcgan.nets._style_mapping import StyleMapping
from funcgan.nets._style_synthesis import StyleSynthesis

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
