"""Sends plain fp32 2-D convolutions and their gradients to the kernels in `convolution.h`.

oneDNN is slow at weight gradients, at few channels and at small images.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from funcgan._compiler.lowerings import kernels, materialize
from funcgan._compiler.lowerings.convolution import CORRELATE, GATHER, SCATTER
from funcgan._compiler.passes.editing import aten, call, is_call, rewrite, value, with_bias


def run(module: fx.GraphModule) -> None:
    @functools.cache
    def window_first(weight: fx.Node) -> fx.Node:
        return call(materialize.OP, call(aten.permute.default, weight, [2, 3, 1, 0]))

    def rule(node: Any) -> fx.Node | None:
        if is_call(node, aten.convolution.default):
            images, weight, bias, *settings = node.args
            inputs, wanted = None, None
        elif is_call(node, operator.getitem) and is_call(node.args[0], aten.convolution_backward.default):
            images, inputs, weight, _, *settings, _ = node.args[0].args
            bias, wanted = None, node.args[1]
        else:
            return None
        stride, padding, dilation, transposed, _, groups = settings
        result = value(node)
        if result.ndim != 4 or result.dtype != torch.float32 or groups != 1 or set(dilation) != {1}:
            return None
        if not result.numel() or not value(images).numel() or min(padding) < 0:
            return None
        size, pairs = list(result.shape), [[pair[0], pair[-1]] for pair in (stride, padding)]
        if wanted == 1:
            wide, narrow = (images, inputs) if transposed else (inputs, images)
            gradient = call(CORRELATE, wide, narrow, [*size[2:], size[1], size[0]], *pairs)
            return call(aten.permute.default, gradient, [3, 2, 0, 1])
        if transposed == (wanted == 0):
            output = call(GATHER, images, window_first(weight), size, *pairs)
        else:
            output = call(SCATTER, images, weight, size, *pairs)
        return with_bias(output, bias)

    if kernels.INSTRUCTIONS:
        rewrite(module, rule)
