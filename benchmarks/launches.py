"""CUDA launches for each phase, counted with no GPU. It needs the environment that .ci/cuda makes."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import measure
import torch
import typer
from routes import ByHand, Funcgan
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS

from funcgan._compiler.graph import Signature

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cuda_rehearsal import rehearse

CASES = {"mlp-small": "fp32", "dcgan-64": "bf16", "unet": "bf16", "dit-64": "bf16", "dit-64-r1": "bf16"}
_FREE = re.compile("empty|_unsafe_view|profiler|_local_scalar|lift_fresh|squeeze_|::t_")


class Operations(TorchDispatchMode):
    """Counts the ATen ops that are neither views nor allocations. On a GPU each is at least one launch."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (op.is_view or _FREE.search(op.name()))
        return op(*args, **(kwargs or {}))


def main(only: Annotated[list[str] | None, typer.Argument(help=f"From: {', '.join(CASES)}.")] = None) -> None:
    rehearse.install()
    rows = []
    for name in only or CASES:
        ours = Funcgan(WORKLOADS[name], measure.CPU, precision=CASES[name])
        theirs = ByHand(WORKLOADS[name], measure.CPU, precision=CASES[name])
        graphs = rehearse.graphs(ours.game)
        updates = theirs.loop.phases() if len(graphs) > 1 else dict.fromkeys(graphs, theirs.loop.step)
        for phase, update in updates.items():
            update(theirs.real[:4])  # The optimiser makes its moments.
            with Operations() as loop:
                update(theirs.real[:4])
            stage, arguments = graphs[phase], (ours.state, ours.real, torch.tensor(0))
            built = rehearse.Rehearsal(stage, *arguments, signature=Signature(updates=True), assemble=False)
            counts = {"funcgan": built.wrapper.launches, "loop": loop.count}
            rows.append({"workload": f"{name}, {CASES[name]}", "phase": phase, **counts})
    measure.print_table(rows)


if __name__ == "__main__":
    typer.run(main)
