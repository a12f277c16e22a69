"""StyleGAN2's mapping network."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from funcgan.nets._checks import check_batch, check_counts, check_labels
from funcgan.nets._precision import widened
from funcgan.nets._spec import recorded
from funcgan.nets._style_layers import EqualisedLinear, activate


def _normalised(vectors: Tensor) -> Tensor:
    return vectors * (widened(vectors).square().mean(1, keepdim=True) + 1e-8).rsqrt().to(vectors.dtype)


class StyleMapping(nn.Module):
    """Latents (N, latent_size) and labels (N,) -> styles (N, style_size). It learns at 0.01 of the rate."""

    @recorded
    def __init__(
        self, latent_size: int = 512, style_size: int = 512, *, depth: int = 8, classes: int = 0
    ) -> None:
        super().__init__()
        check_counts(1, latent_size=latent_size, style_size=style_size, depth=depth)
        check_counts(0, classes=classes)
        self.latent_size, self.style_size, self.classes = latent_size, style_size, classes
        self.embedding = nn.Embedding(classes, latent_size) if classes else None
        sizes = [2 * latent_size if classes else latent_size, *[style_size] * depth]
        self.layers = nn.ModuleList(EqualisedLinear(*pair, rate=0.01) for pair in pairwise(sizes))

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        check_batch(self, "latents", latents, (self.latent_size,))
        check_labels(self, labels, self.classes, latents)
        features = _normalised(latents)
        if self.embedding is not None:
            features = torch.cat([features, _normalised(self.embedding(labels))], dim=1)
        for layer in self.layers:
            features = activate(layer(features))
        return features
