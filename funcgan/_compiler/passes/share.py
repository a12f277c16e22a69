"""Computes each repeated expression once: a forward pass that a loss and its penalty both make, say."""

from typing import Any

from torch import fx

from funcgan._compiler.passes.editing import is_random, rewrite


def run(module: fx.GraphModule) -> None:
    seen: dict[Any, fx.Node] = {}

    def rule(node: fx.Node) -> fx.Node:
        # repr names nodes, and tells 1 from 1.0 and True.
        return (
            node
            if is_random(node)
            else seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        )

    rewrite(module, rule)
