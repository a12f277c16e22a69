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
from funcgan._compiler.cpu import direct_passes

# The workload that each pass is timed on.
SHOWN_ON = {
    "fold_zeros": "dcgan",
    "share": "dcgan-r1",
    "merge_products": "mlp-784",
    "plain_indexing": "vocoder",
    "weight_gradients": "residual",
    "reuse_gradients": "dcgan-r1",
    "flat_convolutions": "vocoder",
    "split_channels": "translator",
    "plain_variance": "translator",
    "thin_convolutions": "dcgan",
    "channels_last": "grouped",
    "sigmoid_gelu": "dit-64",
    "inline_convolutions": "vocoder",
    "inline_group_norms": "unet",
    "inline_attention": "dit-64-r1",
    "inline_products": "mlp-small",
    "hoist": "mlp-784",
    "inline_updates": "vocoder",
}
# A pass that only matters where another does not apply is timed without that one.
WITHOUT = {"hoist": ("inline_updates",)}
MODES = {"compiled": "require", "traced": "trace"}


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
        row = {"pass": name, "on": SHOWN_ON[name]}
        for column, mode in MODES.items():
            if mode == "require" or name not in map(passes.name_of, direct_passes.PASSES):
                usual = (SHOWN_ON[name], mode, *WITHOUT.get(name, ()))
                whole, lacking = prepared(*usual), prepared(*usual, name)
                times = measure.interleaved({"with": whole, "without": lacking}, rounds=rounds)
                row[column] = "{speedup:.2f} ± {speedup_spread:.2f}".format(
                    **measure.summary(*times.values())
                )
        rows.append(row)
        measure.save(out, {**measure.machine(), "results": rows})
    measure.print_table(rows)


if __name__ == "__main__":
    typer.run(main)
