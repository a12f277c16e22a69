"""What every pass uses to read and change a functional ATen graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

Rule = Callable[[fx.Node], fx.Node | None]


def value(node: Any) -> Any:
    """The fake tensor that a node gives. Its shape and dtype hold; its strides may be stale."""
    return node.meta["val"]


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def alike(first: Any, second: Any) -> bool:
    """Whether one node can stand in for the other."""
    a, b = (node.meta.get("val") if isinstance(node, fx.Node) else None for node in (first, second))
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return False
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device


def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node at the graph's insertion point. At least one argument is a node."""
    nodes: list[fx.Node] = []
    fakes = fx.map_arg(args, lambda node: nodes.append(node) or value(node))  # type: ignore[func-returns-value]
    node = nodes[0].graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*fakes, **kwargs)
    return node


def item(node: fx.Node, index: int) -> fx.Node:
    return call(operator.getitem, node, index)


def filled(like: fx.Node, fill: float) -> fx.Node:
    """A constant shaped as `like`, which does not depend on it."""
    fake = value(like)
    options = {"dtype": fake.dtype, "device": fake.device}
    node = like.graph.call_function(aten.full.default, (list(fake.shape), fill), options)
    node.meta["val"] = fake
    return node


def rewrite(module: fx.GraphModule, rule: Rule) -> None:
    """Visits the calls in order. Where `rule` gives a node, that one takes over."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.op == "call_function" and node.users:
            with graph.inserting_before(node):
                replacement = rule(node)
            if replacement is not None and replacement is not node:
                node.replace_all_uses_with(replacement)
    graph.eliminate_dead_code()


def with_bias(images: fx.Node, bias: fx.Node | None) -> fx.Node:
    """Adds a 2-D convolution's bias, if it has one."""
    if bias is None:
        return images
    return call(aten.add.Tensor, images, call(aten.reshape.default, bias, [-1, 1, 1]))
