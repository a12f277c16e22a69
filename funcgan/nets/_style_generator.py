"""A mapping and a synthesis network as one generator, with truncation."""

import torch
from torch import Tensor, nn

from funcgan.errors import InputError
from funcgan.nets._checks import check_counts
from funcgan.nets._spec import recorded

_DECAY = 0.995


def _size(name: str, given: int | None, owner: str, net: nn.Module) -> int:
    size = getattr(net, name, None) if given is None else given
    if size is None:
        raise InputError(f"The {owner} has no `{name}` attribute. Pass StyleGenerator(..., {name}=...).")
    check_counts(1, **{name: size})
    return size


class StyleGenerator(nn.Module):
    """Latents (N, ...) and labels (N,) -> images, through any `mapping` and `synthesis`.

    The mapping returns (N, style_size) or (N, num_layers, style_size), and the synthesis takes the latter.
    The buffer `style_mean`, (num_layers, style_size), is the running mean that truncation pulls towards.
    """

    style_mean: Tensor
    style_weight: Tensor

    @recorded
    def __init__(
        self,
        mapping: nn.Module,
        synthesis: nn.Module,
        *,
        num_layers: int | None = None,
        style_size: int | None = None,
    ) -> None:
        super().__init__()
        for name, net in (("mapping", mapping), ("synthesis", synthesis)):
            if not isinstance(net, nn.Module):
                raise InputError(f"The {name} must be an nn.Module, not {net!r}. Wrap it in one.")
        self.mapping, self.synthesis = mapping, synthesis
        self.num_layers = _size("num_layers", num_layers, "synthesis", synthesis)
        self.style_size = _size("style_size", style_size, "mapping", mapping)
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        self.register_buffer("style_mean", like.new_zeros(self.num_layers, self.style_size))
        # The total weight of the batches seen, 1 - decay**count: dividing by it removes the bias.
        self.register_buffer("style_weight", like.new_zeros(()))

    def styles(
        self,
        latents: Tensor,
        labels: Tensor | None = None,
        *,
        truncation: float | Tensor = 1.0,
        track: bool = False,
    ) -> Tensor:
        """(N, num_layers, style_size). In training mode, `track` advances `style_mean`.

        A `truncation` of 1 leaves the styles alone, and 0 gives their mean.
        """
        styles = self.mapping(latents) if labels is None else self.mapping(latents, labels)
        if tuple(styles.shape[1:]) == (self.style_size,):
            styles = styles[:, None].expand(-1, self.num_layers, -1)
        elif tuple(styles.shape[1:]) != (self.num_layers, self.style_size):
            raise InputError(
                f"The mapping returned {tuple(styles.shape)}, not (N, {self.style_size}) or "
                f"(N, {self.num_layers}, {self.style_size}). Set num_layers and style_size to match it."
            )
        if track and self.training:
            batch_mean = styles.detach().mean(0, dtype=self.style_mean.dtype)
            self.style_weight.mul_(_DECAY).add_(1 - _DECAY)
            self.style_mean.add_((batch_mean - self.style_mean) * ((1 - _DECAY) / self.style_weight))
        if isinstance(truncation, Tensor) or truncation != 1:
            styles = self.style_mean + truncation * (styles - self.style_mean)
        return styles

    def synthesize(self, styles: Tensor) -> Tensor:
        """Styles (N, num_layers, style_size) -> images."""
        return self.synthesis(styles)

    def forward(
        self, latents: Tensor, labels: Tensor | None = None, *, truncation: float | Tensor = 1.0
    ) -> Tensor:
        return self.synthesize(self.styles(latents, labels, truncation=truncation))
