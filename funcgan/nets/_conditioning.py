"""Class conditioning: an embedding beside the latents, and projection in the critic."""

import torch
from torch import Tensor, nn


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
