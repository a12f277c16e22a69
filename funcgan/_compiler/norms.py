"""Traces norm layers from primitives, whose second derivative is a few fused loops.

The stock kernels' double backward is some eighty ops, and InstanceNorm's reshape rules out channels-last.
"""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgan._compiler import passes


class _Standardize(torch.autograd.Function):
    """Gives the standardised values and `1 / std`. Backward is written in those two, and so is its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, axes: Any, eps: float) -> tuple[Tensor, Tensor]:
        centered = inputs - inputs.mean(axes.values, keepdim=True)
        inverse = ((centered * centered).mean(axes.values, keepdim=True) + eps).rsqrt()
        return centered * inverse, inverse

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.axes = inputs[1].values
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, of_inverse: Tensor) -> tuple[Tensor, None, None]:
        outputs, inverse = ctx.saved_tensors
        count = math.prod(outputs.shape[axis] for axis in ctx.axes)
        along = ((gradient * outputs).sum(ctx.axes, keepdim=True) + of_inverse * inverse) / count
        mean = gradient.sum(ctx.axes, keepdim=True) / count
        return (gradient - mean - outputs * along) * inverse, None, None


class _Axes:
    """Opaque, because vmap would take a tuple for a pytree of arguments."""

    def __init__(self, *values: int) -> None:
        self.values = values


def _affine(outputs: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    channel = (-1, *[1] * (outputs.ndim - 2))
    outputs = outputs if weight is None else outputs * weight.view(channel)
    return outputs if bias is None else outputs + bias.view(channel)


def _batch_norm(given: dict[str, Any]) -> Tensor | None:
    inputs = given["input"]
    axes, count = (0, *range(2, inputs.ndim)), inputs.numel() // max(1, inputs.shape[1])
    if not given["training"] or count < 2:
        return None
    if given["running_mean"] is not None:
        with torch.no_grad():
            mean = inputs.mean(axes, keepdim=True)
            variance = ((inputs - mean) * (inputs - mean)).mean(axes, keepdim=True)
            given["running_mean"].data.lerp_(mean.flatten(), given["momentum"])
            given["running_var"].data.lerp_(variance.flatten() * (count / (count - 1)), given["momentum"])
    return _affine(_Standardize.apply(inputs, _Axes(*axes), given["eps"])[0], given["weight"], given["bias"])


def _instance_norm(given: dict[str, Any]) -> Tensor | None:
    inputs = given["input"]
    if not given["use_input_stats"] or given["running_mean"] is not None or math.prod(inputs.shape[2:]) < 2:
        return None
    outputs = _Standardize.apply(inputs, _Axes(*range(2, inputs.ndim)), given["eps"])[0]
    return _affine(outputs, given["weight"], given["bias"])


_FORMS: dict[Any, Any] = {F.batch_norm: _batch_norm, F.instance_norm: _instance_norm}


class FromPrimitives(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FORMS and "norms" not in passes.disabled:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            inputs = bound.arguments["input"]
            # Anything irregular goes to the stock layer, which also raises the stock errors.
            others = [x for name, x in bound.arguments.items() if isinstance(x, Tensor) and name != "input"]
            if inputs.ndim > 1 and all(
                x.shape == inputs.shape[1:2] and x.dtype == inputs.dtype for x in others
            ):
                outputs = _FORMS[function](bound.arguments)
                if outputs is not None:
                    return outputs
        return function(*args, **kwargs)
