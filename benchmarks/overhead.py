"""What surrounds the step: `fit` beside the bare step, and the time until a new process has compiled."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import measure
import torch
import typer
from routes import Funcgan
from workloads import WORKLOADS

import funcgan as fg

STARTUP = """
import measure, routes, workloads
measure.use_threads(1)
routes.Funcgan(workloads.WORKLOADS["dcgan"], measure.CPU, compile="require").cycle()
"""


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


def startup() -> dict[str, float]:
    """Seconds from starting Python to the end of the DCGAN's first cycle."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}  # Precompiled headers too.

        def start() -> None:
            subprocess.run([sys.executable, "-c", STARTUP], cwd=Path(__file__).parent, env=env, check=True)

        return {"cold seconds": measure.seconds(start), "cached seconds": measure.seconds(start)}


def main(out: Path = Path("runs/benchmarks/overhead.json")) -> None:
    starts = startup()
    measure.use_threads(1)
    shares = [fit_share("mlp-small", 20_000), fit_share("dcgan", 60)]
    print("The share of the bare step's rate")
    measure.print_table(shares)
    measure.print_table([starts])
    measure.save(out, {**measure.machine(), "fit": shares, "startup": starts})


if __name__ == "__main__":
    typer.run(main)
