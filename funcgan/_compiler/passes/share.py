"""Computes each repeated expression once: a forward pass that a loss and its penalty both make, say."""

from typing import Any

from torch import fx

from funcgan._compiler.passes.editing import call, is_attention, is_random, rewrite


def _as_if_learning(node: Any) -> fx.Node | None:
    """CUDA's attention skips a small result if no gradient will follow, and so differs between phases."""
    if not is_attention(node.target) or is_random(node):
        return None
    names = [declared.name for declared in node.target._schema.arguments]
    if "compute_log_sumexp" not in names or node.args[index := names.index("compute_log_sumexp")]:
        return None
    return call(node.target, *node.args[:index], True, *node.args[index + 1 :], **node.kwargs)


def run(module: fx.GraphModule) -> None:
    seen: dict[Any, fx.Node] = {}

    def rule(node: fx.Node) -> fx.Node:
        if is_random(node):
            return node
        node = _as_if_learning(node) or node
        # repr names nodes, and tells 1 from 1.0 and True.
        return seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)

    rewrite(module, rule)
