"""Shows how the metrics order held-out digits, a trained generator, an early one and noise."""

from pathlib import Path
from typing import Annotated

import measure
import torch
import typer

import funcgan as fg


def main(
    dinov2: Annotated[bool, typer.Option(help="Add DINOv2's features, which need a download.")] = False,
    out: Path = Path("runs/benchmarks/metric_order.json"),
) -> None:
    torch.manual_seed(0)
    digits = fg.data.load("digits")
    real, held_out = digits.batch(torch.randperm(len(digits))[1:]).chunk(2)
    generator, critic = fg.nets.default_pair(digits.shape, 64)
    adam = fg.optim.adam(3e-4, (0.5, 0.9))
    game = fg.recipes.wgan_gp(generator, critic, (64,), generator_optimizer=adam, critic_optimizer=adam)
    early = fg.fit(game, game.init(), fg.data.Batches(real, 64), steps=1000)
    trained = fg.fit(game, early, fg.data.Batches(real, 64), steps=30_000)
    sets = {
        "held-out digits": held_out,
        "generator at step 30,000": game.sample(trained, len(real)),
        "generator at step 1,000": game.sample(early, len(real)),
        "uniform noise": torch.rand_like(real) * 2 - 1,
    }
    rows = [
        {"set": name, **fg.metrics.compare(real, samples, features)}
        for features in ([None, fg.metrics.dinov2_features()] if dinov2 else [None])
        for name, samples in sets.items()
    ]
    measure.print_table(rows)
    measure.save(out, rows)


if __name__ == "__main__":
    typer.run(main)
