"""Turns `a @ b + c @ d` into one product, so a weight's gradient from several passes is written once."""

from typing import Any

from torch import fx

from funcgan._compiler.passes.editing import alike, aten, call, is_call, rewrite, value


def _factors(node: Any) -> list[tuple[fx.Node, fx.Node]] | None:
    """The pairs (p, q) for which `node` is the sum of `p.T @ q`, if nothing else needs its parts."""
    if len(node.users) > 1:
        return None
    if is_call(node, aten.t.default) and (inner := _factors(node.args[0])):
        return [(right, left) for left, right in inner]
    if is_call(node, aten.mm.default) and is_call(left := node.args[0], aten.t.default):
        return [(left.args[0], node.args[1])]
    return _summands(node)


def _summands(node: Any) -> list[tuple[fx.Node, fx.Node]] | None:
    if not is_call(node, aten.add.Tensor) or node.kwargs or not all(alike(node, arg) for arg in node.args):
        return None
    first, second = (_factors(arg) for arg in node.args)
    return first + second if first and second else None


def _rule(node: Any) -> fx.Node | None:
    pairs = _summands(node)
    if not pairs or (len(node.users) == 1 and _summands(next(iter(node.users)))):
        return None  # The last addition of a chain merges it all.
    # Joining copies the factors, which pays only if they are smaller than the products that it saves.
    if any(value(left).numel() + value(right).numel() > value(node).numel() for left, right in pairs):
        return None
    left, right = (call(aten.cat.default, list(side)) for side in zip(*pairs, strict=True))
    return call(aten.mm.default, call(aten.t.default, left), right)


def run(module: fx.GraphModule) -> None:
    rewrite(module, _rule)
