"""Attention's second derivative, made for a block of queries at a time, so memory is linear in the length.

It is one opaque op, so a traced graph does not grow with the number of blocks, nor hold them all at once.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from funcgan._modules.half import widen

# Scores in a block. A CPU's five arrays of them should stay in its cache; a GPU needs work for each launch.
SCORES = {"cpu": 1 << 16}
_SCORES_ELSEWHERE = 1 << 25
_FEWEST_QUERIES = 64  # Or the products that sum over queries are too thin to be fast.


def _blocks(shape: tuple[int, ...], scores: int) -> Iterator[tuple[slice, ...]]:
    """Indices that tile the first three axes of `shape`, which is (batch, heads, queries, keys)."""
    room, axes = max(_FEWEST_QUERIES, scores // shape[3]), []
    for size in reversed(shape[:3]):
        step = max(1, min(size, room))
        axes.append([slice(start, start + step) for start in range(0, size, step)])
        room //= max(1, size)
    return itertools.product(*reversed(axes))


def _centred(values: Tensor, weights: Tensor) -> Tensor:
    return values.sub_((values * weights).sum(-1, keepdim=True))


def _second_derivative(
    for_query: Tensor,
    for_key: Tensor,
    for_value: Tensor,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Attention's backward pass takes `gradient`, `query`, `key` and `value` to three gradients. Given a
    cotangent for each of those three, this gives one for each of the four.

    With weights p = softmax(q kᵀ), that pass makes the scores' gradient s = p * centred(g vᵀ), then s k,
    sᵀ q and pᵀ g. Tensors are (batch, heads, length, width); keys and values may have fewer heads.
    """
    given, heads = (gradient, query, key, value), query.shape[1]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    shape = (*query.shape[:3], key.shape[2])
    by_query = [x.contiguous() for x in (widen(gradient), widen(query) * scale, widen(for_query) * scale)]
    by_key = [widen(x).repeat_interleave(heads // x.shape[1], 1) for x in (key, for_key, value, for_value)]
    results = [x.new_zeros(x.shape) for x in (*by_query[:2], *by_key[::2])]
    for index in _blocks(shape, SCORES.get(query.device.type, _SCORES_ELSEWHERE) * _threads(query)):
        seen = slice(index[2].stop if causal else None)
        g, q, uq, dg, dq = (x[index].flatten(0, 1) for x in (*by_query, *results[:2]))
        k, uk, v, uv, dk, dv = (x[index[0], index[1], seen].flatten(0, 1) for x in (*by_key, *results[2:]))
        p = q @ k.mT
        if causal:
            late = p[..., index[2].start :]
            late += late.new_full(late.shape[1:], -torch.inf).triu_(1)
        if mask is None:
            p = p.softmax(-1)
        else:
            part = mask.expand(shape)[index][..., seen].flatten(0, 1)
            p = p.where(part, -torch.inf) if part.dtype == torch.bool else p.add_(part)
            blind = p.amax(-1, keepdim=True) == -torch.inf  # A query that sees no key gives zeros.
            p = p.softmax(-1).masked_fill_(blind, 0)
        e = _centred(g @ v.mT, p)
        w = _centred((uq @ k.mT).baddbmm_(q, uk.mT), p)  # The cotangent of s.
        r = _centred((g @ uv.mT).addcmul_(w, e), p).mul_(p)  # That of the scores.
        s, t = e.mul_(p), w.mul_(p)
        dg.baddbmm_(p, uv).baddbmm_(t, v)
        dq.baddbmm_(r, k, alpha=scale).baddbmm_(s, uk, alpha=scale)
        dk.baddbmm_(r.mT, q).baddbmm_(s.mT, uq)
        dv.baddbmm_(t.mT, g)
    return tuple(
        total.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype)
        for total, x in zip(results, given, strict=True)
    )


def _threads(tensor: Tensor) -> int:
    return torch.get_num_threads() if tensor.is_cpu else 1


def _shapes(*args: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in args[3:7])


_library = torch.library.Library("funcgan", "FRAGMENT")
_library.define(
    "attention_second_derivative(Tensor for_query, Tensor for_key, Tensor for_value, Tensor gradient, "
    "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("attention_second_derivative", _second_derivative, "CompositeExplicitAutograd")
_library.impl("attention_second_derivative", _shapes, "Meta")
OP = torch.ops.funcgan.attention_second_derivative.default
