"""Sends fp32 2-D convolutions and their gradients to the kernels in `convolution.h`.

oneDNN is slow at weight gradients, at few channels and at small images.
"""

import torch
from torch import fx

from funcgan._compiler.cpu import kernels
from funcgan._compiler.cpu.convolution import CORRELATE, GATHER, SCATTER, suits_winograd
from funcgan._compiler.passes.editing import (
    aten,
    call,
    convolution_of,
    is_call,
    item,
    rewrite,
    value,
    with_bias,
)

# Channels. The kernels vectorise over the narrow side's channels, or over a row of the wide side's window.
# `convolution.py` defines the two sides.
_FEW_CHANNELS = 8


def _rule(node: fx.Node) -> fx.Node | None:
    if (conv := convolution_of(node)) is None:
        return None
    images, weight, bias, stride, padding, dilation, transposed, groups, wanted, inputs = conv
    result = value(node)
    if result.ndim != 4 or result.dtype != torch.float32:
        return None
    narrow_channels, wide_channels, *kernel = value(weight).shape
    if not result.numel() or not value(images).numel() or min(padding) < 0:
        return None
    if groups > 1 and narrow_channels < _FEW_CHANNELS * groups:
        return None
    size = list(result.shape)
    stride, padding, dilation = ([pair[0], pair[-1]] for pair in (stride, padding, dilation))
    # At a stride of 1 the wide and narrow sides can be swapped, if the weight is reversed.
    margin = [(k - 1) * d - p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    reverse = stride == [1, 1] and groups == 1 and min(margin) >= 0
    gathers = transposed == (wanted == 0)
    is_thin = narrow_channels < _FEW_CHANNELS <= wide_channels and value(images).shape[3] > kernel[1]
    # Winograd's form has no kernel for SCATTER.
    could_gather = wanted != 1 and not gathers
    could_gather &= suits_winograd(size, narrow_channels, kernel, stride, margin, dilation, groups)
    reverse &= is_thin or could_gather
    settings = (size, reverse, stride, margin if reverse else padding, dilation, groups)
    if wanted == 1:
        wide, narrow = (images, inputs) if transposed != reverse else (inputs, images)
        return item(call(CORRELATE, wide, narrow, *settings), 0)
    stored = weight.args[0] if is_call(weight, aten.clone.default) else weight  # Before `channels_last`.
    return with_bias(
        item(call(GATHER if gathers != reverse else SCATTER, images, stored, *settings), 0), bias
    )


def run(module: fx.GraphModule) -> None:
    if kernels.INSTRUCTIONS:
        rewrite(module, _rule)
