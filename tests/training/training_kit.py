"""Tiny games and runs. As a script it trains one, for tests that need a real process."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import funcgan as fg

ROOT = Path(__file__).parents[2]
ENV = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def wgan(width=8, shape=(2,), **options):
    torch.manual_seed(0)
    generator, critic = fg.nets.default_pair(shape, 3, width=width, classes=options.get("classes", 0))
    return fg.recipes.wgan_gp(generator, critic, (3,), **{"n_critic": 2, "compile": False} | options)


def stylegan2(**options):
    torch.manual_seed(0)
    return fg.recipes.stylegan2(
        fg.nets.StyleMapping(4, 4, depth=1),
        fg.nets.StyleSynthesis(16, 1, 4, width=2),
        fg.nets.StyleCritic(16, 1, width=2),
        (4,),
        r1_every=4,
        path_every=2,
        compile=False,
        **options,
    )


def points(count=50, shape=(2,)):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(1)).tanh()


def train(game, out, steps, data=None, state=None, **options):
    data = fg.data.Batches(points(), 8) if data is None else data
    options = {"log_every": 4, "save_every": 6, "progress": False} | options
    return fg.fit(game, state or game.init(), data, steps=steps, out=out, **options)


def rows(out):
    lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name != "seconds"} for line in lines]


def contents(out):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}


def assert_identical(one, other):
    assert one.step == other.step
    torch.testing.assert_close(fg.tree.named_leaves(one), fg.tree.named_leaves(other), rtol=0, atol=0)


def signal_at(game, step, number):
    """Makes this process signal itself in the middle of a step."""
    plain = game.step

    def interrupted(state, batch):
        if state.step == step:
            os.kill(os.getpid(), number)
        return plain(state, batch)

    game.step = interrupted


if __name__ == "__main__":
    out, steps, name, step = sys.argv[1:]
    fg.distributed.init("cpu", timeout=60)
    game = wgan()
    if fg.distributed.rank() == fg.distributed.world_size() - 1:
        signal_at(game, int(step), getattr(signal, name))
    try:
        train(game, out, int(steps))
    except fg.errors.FuncganError:
        signal.raise_signal(signal.SIGTERM)  # The earliest at which torchrun's own could end this rank.
