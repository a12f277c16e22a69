"""Norm layers from plain arithmetic, whose derivatives are right at every order.

The stock kernels treat saved statistics as constants beyond their second derivative (weight norm beyond
its first). Differentiating through an update goes that far, and would be off by tens of percent.
"""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIGNATURES: dict[Any, inspect.Signature] = {
    norm: inspect.signature(norm) for norm in (F.batch_norm, F.instance_norm, F.layer_norm)
}


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _normalize(given: dict[str, Any], axes: Iterable[int], affine_shape: tuple[int, ...]) -> Tensor:
    inputs, axes = given["input"], tuple(axes)
    centered = inputs - inputs.mean(axes, keepdim=True)
    outputs = centered * (centered.square().mean(axes, keepdim=True) + given["eps"]).rsqrt()
    if given["weight"] is not None:
        outputs = outputs * given["weight"].reshape(affine_shape)
    return outputs if given["bias"] is None else outputs + given["bias"].reshape(affine_shape)


class PlainNorms(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch._weight_norm:
            return _weight_norm(*args, **kwargs)
        if function not in _SIGNATURES:
            return function(*args, **kwargs)
        bound = _SIGNATURES[function].bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if function is F.layer_norm:
            shape = tuple(given["normalized_shape"])
            return _normalize(given, range(-len(shape), 0), shape)
        if not given["training" if function is F.batch_norm else "use_input_stats"]:
            return function(*args, **kwargs)
        if given["running_mean"] is not None:
            with torch.no_grad():
                function(*args, **kwargs)  # Advances the running statistics.
        positions = range(2, given["input"].ndim)
        axes = (0, *positions) if function is F.batch_norm else positions
        return _normalize(given, axes, (-1, *[1] * len(positions)))
