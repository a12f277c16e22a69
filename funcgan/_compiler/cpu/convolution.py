"""Teaches Inductor the ops of `convolution.h`: a 2-D convolution, its transpose and its weight gradient.

These are GATHER, SCATTER and CORRELATE. Each takes two tensors, the result's shape, whether the weight is
reversed, and `conv2d`'s settings. The wide side is the convolution's input, and the narrow side its output.

Images have shape (N, C, H, W), and a weight has shape (narrow channels, a group's wide channels, H, W). A
reversed weight has its first two axes swapped, and its last two flipped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import grad

from funcgan._compiler.cpu import kernels


def suits_winograd(narrow: Sequence[int], wide_channels: int, kernel: Sequence[int], *settings: Any) -> bool:
    """Whether `winograd.h` applies, and its transforms cost less than they save. `narrow` is a shape."""
    (count, channels, *sides), (stride, _, dilation, groups) = narrow, settings
    if [*kernel, *stride, *dilation, groups] != [3, 3, 1, 1, 1, 1, 1]:
        return False
    is_wide = all(x >= 32 and not x % kernels.WIDEST_VECTOR for x in (channels, wide_channels))
    return is_wide and min(sides) >= 4 and count * sides[0] * sides[1] >= 192


def _define(name: str, reference: Callable[..., Tensor], channels_last: bool) -> Any:
    def empty(first: Tensor, second: Tensor, size: Sequence[int], *settings: Any) -> list[Tensor]:
        return [first.new_empty_strided(size, kernels.strides(size, channels_last=channels_last))]

    settings = "bool reversed, int[] stride, int[] padding, int[] dilation, int groups"
    schema = f"{name}(Tensor first, Tensor second, int[] size, {settings})"
    return kernels.define(schema, lambda *args: [reference(*args)], empty)


def _turned(weight: Tensor, reverse: bool) -> Tensor:
    return weight.transpose(0, 1).flip(2, 3) if reverse else weight


def _gather(wide: Tensor, weight: Tensor, size: Sequence[int], reverse: bool, *settings: Any) -> Tensor:
    return torch.conv2d(wide, _turned(weight, reverse), None, *settings)


def _scatter(narrow: Tensor, weight: Tensor, size: Sequence[int], reverse: bool, *settings: Any) -> Tensor:
    return grad.conv2d_input(size, _turned(weight, reverse), narrow, *settings)


def _correlate(wide: Tensor, narrow: Tensor, size: Sequence[int], reverse: bool, *settings: Any) -> Tensor:
    shape = _turned(wide.new_empty(size), reverse).shape
    return _turned(grad.conv2d_weight(wide, shape, narrow, *settings), reverse)


GATHER = _define("gather_windows", _gather, True)
SCATTER = _define("scatter_windows", _scatter, True)
CORRELATE = _define("correlate_windows", _correlate, False)


def _lower(op: Any, first: Any, second: Any, size: Any, reverse: bool, *settings: Any) -> Any:
    *spacings, groups = settings
    wide, narrow, (_, _, *kernel) = {
        GATHER: (first.get_size(), size, second.get_size()),
        SCATTER: (size, first.get_size(), second.get_size()),
        CORRELATE: (first.get_size(), second.get_size(), size),
    }[op]
    images = [kernels.braces(*shape[2:], shape[1] // groups) for shape in (wide, narrow)]
    pairs = [kernels.braces(*pair) for pair in (kernel, *spacings)]
    geometry = kernels.braces(wide[0], groups, *images, *pairs, int(reverse), torch.get_num_threads())
    name, source = op.overloadpacket.__name__, ""
    if op is not SCATTER and suits_winograd(narrow, wide[1], kernel, *settings):
        name, source, geometry = f"winograd::{name}", kernels.header("winograd"), kernels.braces(geometry)
    inputs = [
        kernels.laid_out(first, channels_last=True),
        kernels.laid_out(second, channels_last=op is CORRELATE),
    ]
    layouts = kernels.layouts_of(op, (first, second, size, reverse, *settings))
    return kernels.call(op, inputs, layouts, lambda *x: [*map(kernels.pointer, x), geometry], name, source)


@functools.cache
def register_lowering() -> None:
    kernels.register_lowering(_lower, GATHER, SCATTER, CORRELATE)
