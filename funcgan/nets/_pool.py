"""A history of fakes for a critic to see (Shrivastava et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from funcgan.nets._parts import check_batch, check_counts, checked_shape


class Pool(nn.Module):
    """Fakes (N, *shape) -> as many, of which about half are past ones once the pool is full.

    Each fake in turn takes a free place. If there is none, with probability 1/2 it changes places with a
    random past fake. Give the pool to the critic's player, as a net: the fakes are its buffers, so they
    are in the state, micro-batches fill it in turn, and every process keeps the first one's.

    Args:
        shape: The shape of one sample.
        size: The number of past fakes.
    """

    fakes: Tensor
    count: Tensor

    def __init__(self, shape: Sequence[int], size: int = 50) -> None:
        super().__init__()
        check_counts(1, size=size)
        self.shape, self.size = checked_shape(shape), size
        self.register_buffer("fakes", torch.zeros(size, *self.shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, fakes: Tensor) -> Tensor:
        """What the critic should see, with no gradient. In eval mode, `fakes` themselves.

        Args:
            fakes: The newest ones, (N, *shape).
        """
        check_batch(self, "fakes", fakes, self.shape)
        fakes, size = fakes.detach(), self.size
        if not self.training:
            return fakes
        rows, places = (torch.arange(n, device=fakes.device) for n in (len(fakes), size))
        is_full = self.count + rows >= size
        drawn = (torch.rand(len(fakes), device=fakes.device) * 2 * size).long()  # From `size` on: no place.
        taken = torch.where(is_full, drawn, self.count + rows)

        # Indices into `known`, whose later rows are newer: a place holds the last fake that took it.
        known, new = torch.cat([self.fakes, fakes]), size + rows
        came_before = (taken[:, None] == taken) & (rows[:, None] > rows)
        displaced = torch.where(came_before, new, taken[:, None]).amax(1)
        holders = torch.where(places[:, None] == taken, new, places[:, None]).amax(1)
        self.fakes.copy_(known[holders])
        self.count.copy_((self.count + len(fakes)).clamp(max=size))
        return known[torch.where(is_full & (taken < size), displaced, new)]
