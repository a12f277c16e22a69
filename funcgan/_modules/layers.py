"""Stand-ins for the stock layers and kernels that have no second derivative."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgan import _collectives
from funcgan._modules.half import widen
from funcgan._modules.switches import plain_recurrence


def _unfused(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with plain_recurrence():
        return forward(*args, **kwargs)


def _synchronized_batch_norm(layer: Any, inputs: Tensor) -> Tensor:
    """BatchNorm over the joined batch of all ranks, which may differ in size."""
    tracked = layer.training and layer.track_running_stats
    momentum = layer.momentum or 0.0
    if tracked:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:
            momentum = 1 / layer.num_batches_tracked.item()
    if not layer.training or _collectives.world_size() == 1:
        statistics = (layer.running_mean, layer.running_var)
        from_batch = layer.training or layer.running_mean is None
        return F.batch_norm(inputs, *statistics, layer.weight, layer.bias, from_batch, momentum, layer.eps)
    inputs = widen(inputs)
    axes, channel = [0, *range(2, inputs.ndim)], (1, -1, *[1] * (inputs.ndim - 2))
    local_count = inputs.new_full((1,), inputs.numel() // inputs.shape[1])
    totals = _collectives.total(torch.cat([inputs.sum(axes), local_count]))
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centered = inputs - mean.view(channel)
    variance = _collectives.total(centered.square().sum(axes)) / count
    if tracked:
        layer.running_mean.lerp_(mean.detach(), momentum)
        layer.running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    outputs = centered * (variance + layer.eps).rsqrt().view(channel)
    return outputs * layer.weight.view(channel) + layer.bias.view(channel) if layer.affine else outputs


def substitute(private: nn.Module) -> None:
    """Changes a private copy in place."""
    for layer in private.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["forward"] = functools.partial(_unfused, layer.forward)
        elif isinstance(layer, nn.SyncBatchNorm):
            vars(layer)["forward"] = functools.partial(_synchronized_batch_norm, layer)
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # The same gradient, dense.
