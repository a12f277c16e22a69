"""The peak memory of a whole `fit` against a hand-written loop, where the state outweighs the activations."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import measure
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from workloads import WORKLOADS, Workload, build, mlps

import funcgan as fg
from funcgan._engine.game import runner_of

STEPS = 4
CHOICES = {
    "mlp-784": WORKLOADS["mlp-784"],
    "deep": Workload("MLPs of 6 × 768", lambda: mlps([768] * 7, [*[768] * 7, 1]), (768,), (768,), 32),
}


class Loop:
    """Fused Adam, a frozen critic for the generator's update, and no gradient kept past its update."""

    def __init__(self, generator: nn.Module, critic: nn.Module, latent_shape: tuple[int, ...]) -> None:
        self.nets, self.latent_shape = (generator, critic), latent_shape
        self.optimizers = [torch.optim.Adam(net.parameters(), 2e-4, fused=True) for net in self.nets]

    def step(self, real: Tensor) -> None:
        generator, critic = self.nets
        fake = generator(torch.randn(len(real), *self.latent_shape))
        critic.requires_grad_(True)
        self._update(1, F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean())
        critic.requires_grad_(False)
        self._update(0, F.softplus(-critic(fake)).mean())

    def _update(self, player: int, loss: Tensor) -> None:
        loss.backward()
        self.optimizers[player].step()
        self.optimizers[player].zero_grad()


def by_hand(workload: Workload, folder: Path) -> None:
    generator, critic, real = build(workload, measure.CPU)
    loop = Loop(generator, critic, workload.latent_shape)
    for _ in range(STEPS):
        loop.step(real)
    weights = [net.state_dict() for net in loop.nets]
    torch.save((weights, [optimizer.state_dict() for optimizer in loop.optimizers]), folder / "loop.pt")


def peaks(workload: Workload, compile: Any) -> dict[str, float]:
    """Each counts the modules, and all that is made from them."""

    def repeated(batch: Tensor) -> Iterator[Tensor]:
        while True:
            yield batch

    def new_game() -> tuple[fg.Game, Tensor]:
        generator, critic, real = build(workload, measure.CPU)
        return fg.recipes.gan(generator, critic, workload.latent_shape, compile=compile), real

    def fit(game: fg.Game, real: Tensor, folder: Path) -> None:
        fg.fit(game, game.init(), repeated(real), steps=STEPS, out=folder, save_every=2, progress=False)

    def steps(donate: bool, checks: bool = True) -> None:
        state = game.init()
        with mock.patch.object(runner_of(game).compiler, "checks_again", checks):
            for _ in range(STEPS):
                state, _ = game.step(state, real, donate=donate)

    def peak(task: Callable[[Path], object]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return measure.peak_megabytes(lambda: task(Path(folder)))

    game, real = new_game()
    state = game.init()
    game.prepare(state, real)  # This fills the cache, so that Inductor does not run under the profiler.
    modules = sum(leaf.nbytes for leaf in fg.tree.leaves(state.params)) / 1e6
    return {
        "modules": modules,
        "one state": sum(leaf.nbytes for leaf in fg.tree.leaves(state)) / 1e6,
        "loop": peak(lambda folder: by_hand(workload, folder)),
        "step": modules + peak(lambda _: steps(False)),
        "step, donating, unchecked": modules + peak(lambda _: steps(True, checks=False)),
        "step, donating": modules + peak(lambda _: steps(True)),
        "fit, prepared": modules + peak(lambda folder: fit(game, real, folder)),
        "fit, with its first call": peak(lambda folder: fit(*new_game(), folder)),
    }


def main(
    only: str | None = None, trace: bool = False, out: Path = Path("runs/benchmarks/fit_memory.json")
) -> None:
    """The peak of torch's allocator in MB. With --trace the graph runs op by op."""
    torch.set_num_threads(1)
    chosen = [workload for name, workload in CHOICES.items() if only in (None, name)]
    rows = [{"workload": x.title, **peaks(x, "trace" if trace else "require")} for x in chosen]
    measure.print_table(rows)
    measure.save(out, {**measure.machine(), "peaks": rows})


if __name__ == "__main__":
    typer.run(main)
