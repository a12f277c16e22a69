"""Keeps scalar work, such as Adam's powers of beta, out of Inductor's loops over a weight.

It matters for the updates that `inline_updates` does not take, which are all of them on an ARM processor.
"""

from torch import fx

from funcgan._compiler.cpu import materialize
from funcgan._compiler.passes.editing import call, is_costly_scalar


def run(module: fx.GraphModule) -> None:
    for node in list(filter(is_costly_scalar, module.graph.nodes)):
        users = list(node.users)
        with module.graph.inserting_after(node):
            once = call(materialize.OP, node)
        for user in users:
            user.replace_input_with(node, once)
