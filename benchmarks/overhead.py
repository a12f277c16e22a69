"""What `fit` adds to the bare step."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import measure
import torch
import typer
from routes import Funcgan
from workloads import WORKLOADS

import funcgan as fg


def fit_share(name: str, steps: int) -> dict[str, Any]:
    route = Funcgan(WORKLOADS[name], measure.CPU, compile="require")
    batches = fg.data.Batches(torch.rand(8192, *route.real.shape[1:]) * 2 - 1, len(route.real))
    route.cycle()

    def fit(folder: bool) -> None:
        with tempfile.TemporaryDirectory() as out:
            fg.fit(route.game, route.game.init(), batches, steps=steps, out=out if folder else None)

    tasks: dict[str, measure.Task] = {
        "bare": functools.partial(route.from_scratch, steps),
        "fit": functools.partial(fit, False),
        "fit with a run folder": functools.partial(fit, True),
    }
    times = measure.interleaved(tasks, rounds=3)
    shares = {
        task: measure.summary(own, times["bare"])["speedup"] for task, own in times.items() if task != "bare"
    }
    return {"workload": name, "steps": steps, **shares}


def main(out: Path = Path("runs/benchmarks/overhead.json")) -> None:
    measure.use_threads(1)
    shares = [fit_share("mlp-small", 20_000), fit_share("dcgan", 60)]
    print("The share of the bare step's rate")
    measure.print_table(shares)
    measure.save(out, {**measure.machine(), "fit": shares})


if __name__ == "__main__":
    typer.run(main)
