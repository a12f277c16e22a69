"""What each graph pass gains: a step's time with the pass left out, over its time with it."""

import functools
import logging
from pathlib import Path
from typing import Annotated, Any

import measure
import typer
from routes import NEVER, Funcgan
from workloads import WORKLOADS

from funcgan._compiler import passes

# The workload, the value of compile, and any pass that is left out of both because it does the same work.
# A pass that both routes use is shown on the one that starts sooner.
SHOWN_ON = {
    "fold_zeros": ("dcgan", "trace"),
    "share": ("dcgan-r1", "trace"),
    "merge_products": ("mlp-784", "trace"),
    "plain_indexing": ("vocoder", "trace"),
    "weight_gradients": ("residual", "trace"),
    "reuse_gradients": ("dcgan-r1", "trace"),
    "flat_convolutions": ("vocoder", "trace"),
    "split_channels": ("translator", "trace"),
    "plain_variance": ("translator", "trace"),
    "pointwise_convolutions": ("grouped", "trace"),
    "thin_convolutions": ("dcgan", "trace"),
    "channels_last": ("grouped", "trace"),
    "inline_convolutions": ("vocoder", "require"),
    "inline_products": ("mlp-small", "require"),
    "hoist": ("mlp-784", "require", "inline_updates"),
    "inline_updates": ("vocoder", "require"),
}


@functools.cache
def prepared(workload: str, mode: str, *without: str) -> measure.Task:
    step = Funcgan(WORKLOADS[workload], measure.CPU, NEVER, compile=mode).step
    passes.disabled.update(without)
    step()
    passes.disabled.clear()
    return step


def main(
    only: Annotated[list[str] | None, typer.Argument(help=f"From: {', '.join(SHOWN_ON)}.")] = None,
    rounds: measure.Rounds = 9,
    out: Path = Path("runs/benchmarks/graph_passes.json"),
) -> None:
    if unknown := set(only or ()) - set(SHOWN_ON):
        raise typer.BadParameter(f"No pass {sorted(unknown)}. Choose from: {', '.join(SHOWN_ON)}.")
    measure.use_threads(1)
    logging.getLogger("funcgan").setLevel(logging.WARNING)
    rows: list[dict[str, Any]] = []
    for name in only or SHOWN_ON:
        whole, lacking = prepared(*SHOWN_ON[name]), prepared(*SHOWN_ON[name], name)
        times = measure.interleaved({"with": whole, "without": lacking}, rounds=rounds)
        rows.append({"pass": name, "on": ", ".join(SHOWN_ON[name]), **measure.summary(*times.values())})
        measure.save(out, {**measure.machine(), "results": rows})
    measure.print_table(rows)


if __name__ == "__main__":
    typer.run(main)
