"""Sends plain fp32 2-D convolutions and their gradients to the kernels in `convolution.h`.

oneDNN is slow at weight gradients, at few channels and at small images.
"""

import functools

import torch
from torch import fx

from funcgan._compiler.cpu import kernels, materialize
from funcgan._compiler.cpu.convolution import CORRELATE, GATHER, SCATTER
from funcgan._compiler.passes.editing import aten, call, convolution_of, rewrite, value, with_bias


def run(module: fx.GraphModule) -> None:
    @functools.cache
    def window_first(weight: fx.Node) -> fx.Node:
        return call(materialize.OP, call(aten.permute.default, weight, [2, 3, 1, 0]))

    def rule(node: fx.Node) -> fx.Node | None:
        if (conv := convolution_of(node)) is None:
            return None
        images, weight, bias, stride, padding, dilation, transposed, groups, wanted, inputs = conv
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
