"""The LeNet of the domain-adaptation papers."""

from collections.abc import Sequence

from torch import nn

from funcgan.errors import InputError
from funcgan.nets._checks import check_counts


def lenet(shape: Sequence[int], features: int = 500) -> nn.Sequential:
    """Images (N, *shape) -> features (N, features), through two 5×5 convolutions with max pooling."""
    if len(shape) != 3 or min(shape[1:]) < 16:
        raise InputError(f"LeNet takes (C, H, W) images with sides of 16 or more, not {shape}. Resize them.")
    check_counts(1, features=features)
    height, width = ((side - 12) // 4 for side in shape[1:])
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(50 * height * width, features), nn.ReLU()),
    )
