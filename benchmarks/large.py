"""`fit` on a large pretrained net against a hand-written loop: peak memory, the run folder, and step time."""

import copy
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measure
import torch
import typer
from torch import Tensor, nn

import funcgan as fg

STEPS, LAYERS, RANK, RATE, HALF_LIFE = 4, 16, 4, 1e-4, 100
UNCHECKED_STEP = 6  # No graph is built or compared with its loss on this step.


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def nets_of(width: int, adapters: bool) -> dict[str, nn.Module]:
    """A student that has adapters on its teacher's own layers, or one that trains all its weights."""
    torch.manual_seed(0)
    layers = [nn.Linear(width, width).requires_grad_(not adapters) for _ in range(LAYERS)]

    def stack(layers: list[Any]) -> nn.Module:
        return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))

    if adapters:
        return {"student": stack([Adapted(layer) for layer in layers]), "teacher": stack(layers)}
    return {"student": stack(layers), "teacher": nn.Tanh()}


def distance(net: Callable[[str], Any], x: Tensor) -> Tensor:
    return (net("student")(x) - net("teacher")(0.5 * x)).square().mean()


def student_loss(ctx: fg.Context, x: Tensor) -> dict[str, Tensor]:
    return {"student": distance(ctx.net, x)}


class Loop:
    """Fused Adam, an average of the trained weights alone, and no gradient kept past its update."""

    def __init__(self, nets: dict[str, nn.Module]) -> None:
        self.nets = nets
        self.trained = {name: x for name, x in nets["student"].named_parameters() if x.requires_grad}
        self.average = {name: x.detach().clone() for name, x in self.trained.items()}
        self.optimizer = torch.optim.Adam(self.trained.values(), RATE, fused=True)

    def step(self, x: Tensor) -> None:
        distance(self.nets.__getitem__, x).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for name, mean in self.average.items():
            mean.lerp_(self.trained[name].detach(), 1 - 0.5 ** (1 / HALF_LIFE))

    def run(self, x: Tensor, folder: Path) -> None:
        for _ in range(STEPS):
            self.step(x)
        torch.save((self.trained, self.optimizer.state_dict(), self.average), folder / "loop.pt")


def game_of(nets: dict[str, nn.Module], compile: Any) -> fg.Game:
    return fg.Game(
        nets,
        {"student": fg.Player("student", fg.optim.adam(RATE))},
        [fg.Phase("distil", student_loss, "student")],
        ema={"student": fg.Ema(HALF_LIFE, None)},
        compile=compile,
        copy=False,
    )


def check_same(width: int, x: Tensor, adapters: bool) -> None:
    """Exits unless the loop and the game make the same updates, so that they can be compared."""
    nets = {name: net.double() for name, net in nets_of(width, adapters).items()}
    loop, game = Loop(copy.deepcopy(nets)), game_of(nets, False)
    state = game.init()
    for _ in range(STEPS):
        loop.step(x.double())
        state, _ = game.step(state, x.double())
    for ours, theirs in (
        (state.params["student"], loop.trained),
        (state.ema["student"]["params"], loop.average),
    ):
        if not all(torch.allclose(ours[name], x, rtol=0, atol=1e-9) for name, x in theirs.items()):
            raise SystemExit("The loop does not compute what the game computes.")


def fit(game: fg.Game, x: Tensor, folder: Path) -> None:
    batches = itertools.repeat(x)
    fg.fit(game, game.init(), batches, steps=STEPS, out=folder, save_every=2, progress=False, donate=True)


def peak_and_folder(task: Callable[[Path], object]) -> tuple[float, float]:
    """In MB: the peak of torch's allocator, and the size of what the task wrote."""
    with tempfile.TemporaryDirectory() as name:
        peak = measure.peak_megabytes(lambda: task(Path(name)))
        return peak, sum(file.stat().st_size for file in Path(name).rglob("*") if file.is_file()) / 1e6


def unchecked_peak(width: int, x: Tensor, compile: Any) -> float:
    """The peak in MB of a whole run's allocations, within one step that makes no check."""

    def task() -> None:
        game = game_of(nets_of(width, adapters=False), compile)
        state = game.init()
        for _ in range(UNCHECKED_STEP):
            state, _ = game.step(state, x, donate=True)
        with torch.autograd.profiler.record_function(measure.COUNTED):
            game.step(state, x, donate=True)

    return measure.peak_megabytes(task)


def row(title: str, unit: str, loop: float, ours: float, ratio: float | None = None) -> dict[str, Any]:
    return {"measure": title, "unit": unit, "loop": loop, "funcgan": ours, "ratio": ratio or ours / loop}


def memory_rows(width: int, x: Tensor, adapters: bool, compile: Any) -> list[dict[str, Any]]:
    """Each peak counts the modules and the call that compiles."""
    if compile == "require":  # This fills the cache, so that Inductor does not run under the profiler.
        game = game_of(nets_of(width, adapters), compile)
        game.prepare(game.init(), x)
        del game
    loop = peak_and_folder(lambda folder: Loop(nets_of(width, adapters)).run(x, folder))
    ours = peak_and_folder(lambda folder: fit(game_of(nets_of(width, adapters), compile), x, folder))
    if adapters:
        return [
            row("Adapters: peak", "MB", loop[0], ours[0]),
            row("Adapters: folder", "MB", loop[1], ours[1]),
        ]
    return [
        row("Every weight: peak", "MB", loop[0], ours[0]),
        row("Every weight: peak of an unchecked step", "MB", loop[0], unchecked_peak(width, x, compile)),
    ]


def time_row(width: int, x: Tensor, adapters: bool, compile: Any, rounds: int) -> dict[str, Any]:
    nets = nets_of(width, adapters)
    loop, game = Loop(copy.deepcopy(nets)), game_of(nets, compile)
    states = [game.init()]

    def step() -> None:
        states.append(game.step(states.pop(), x, donate=True)[0])

    times = measure.interleaved({"loop": lambda: loop.step(x), "funcgan": step}, rounds=rounds)
    result = measure.summary(times["funcgan"], times["loop"])
    return row(
        f"{'Adapters' if adapters else 'Every weight'}: {'compiled' if compile else 'eager'} step",
        "ms",
        1e3 * statistics.median(times["loop"]),
        result["ms"],
        1 / result["speedup"],
    )


def main(
    only: str | None = None,
    width: int = 1536,
    batch_size: int = 32,
    trace: bool = False,
    rounds: measure.Rounds = 21,
    out: Path = Path("runs/benchmarks/large.json"),
) -> None:
    """The default width gives a base of 151 MB. --only takes adapters, time or full.

    With --trace the graph runs op by op.
    """
    torch.set_num_threads(1)
    x, compile = torch.randn(batch_size, width), "trace" if trace else "require"
    for adapters in (True, False):
        check_same(8, x[:, :8], adapters)
    parts = {
        "adapters": lambda: memory_rows(width, x, True, compile),
        "time": lambda: [time_row(width, x, True, False, rounds), time_row(width, x, False, compile, rounds)],
        "full": lambda: memory_rows(width, x, False, compile),
    }
    if only not in (None, *parts):
        raise typer.BadParameter(f"--only takes one of: {', '.join(parts)}.")
    rows = [row for name, part in parts.items() if only in (None, name) for row in part()]
    measure.print_table(rows)
    measure.save(out, {**measure.machine(), "rows": rows})


if __name__ == "__main__":
    typer.run(main)
