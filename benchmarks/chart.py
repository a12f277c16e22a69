"""Draws the speed-ups in a JSON file of `compiled_vs_eager.py`."""

import json
from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

ROUTES = {
    "compiled": ("funcgan, compiled", "#1f63b5"),
    "jax.jit": ("jax.jit", "#e08a1e"),
    "loop, torch.compile": ("loop with torch.compile", "#6b6b6b"),
    "eager": ("funcgan, eager", "#a9c6e8"),
}


def main(
    results: Path = Path("runs/benchmarks/compiled_vs_eager.json"), out: Path = Path("speed.png")
) -> None:
    rows = json.loads(results.read_text())[0]["results"]
    figure = Figure(figsize=(7.5, 1 + 0.6 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="Speed-up of a whole cycle over the hand-written loop")
    for index, (route, (label, colour)) in enumerate(ROUTES.items()):
        values = [row["cycle"].get(route, {}).get("speedup", np.nan) for row in rows]
        bars = axes.barh(np.arange(len(rows)) + (index - 1.5) / 5, values, 0.19, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    typer.run(main)
