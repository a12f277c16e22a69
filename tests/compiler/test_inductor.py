"""Steps that really are compiled."""

import os
import subprocess
import sys

import torch
from torch import nn

import funcgan as fg
from funcgan._compiler import inductor


def small_dcgan(compile):
    torch.manual_seed(0)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(4, 6, 4, bias=False), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.ConvTranspose2d(6, 1, 4, 2, 1), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 6, 4, 2, 1, bias=False), nn.InstanceNorm2d(6, affine=True), nn.LeakyReLU(0.2)),
        *(nn.Dropout(0.2), nn.Flatten(), nn.Linear(96, 1, bias=False)),
    )
    return fg.recipes.wgan_gp(generator, critic, (4, 1, 1), n_critic=2, compile=compile)


def train(game, state, steps):
    for _ in range(steps):
        state, info = game.step(state, fg.random.uniform(fg.random.key(state.step), (8, 1, 8, 8)))
    return state, info


def test_a_compiled_run_equals_eager_is_pure_and_resumes_exactly_from_the_cache(tmp_path, monkeypatch):
    eager, game = small_dcgan(False), small_dcgan("require")
    expected = train(eager, eager.init(), 6)
    with fg.testing.max_compiles(2):
        halfway, _ = train(game, game.init(), 3)
        fg.save_checkpoint(halfway, tmp_path / "half.safetensors")
        found = train(game, halfway, 3)
        fg.testing.assert_pure(game.step, halfway, torch.rand(8, 1, 8, 8))
        frozen, _ = train(game, game.set(halfway, critic_lr=0.0, penalty_weight=1.0), 1)
    assert game.compiled
    fg.testing.assert_trees_close(found, expected, rtol=1e-3, atol=1e-5)
    fg.testing.assert_trees_close(frozen.params["critic"], halfway.params["critic"], rtol=0, atol=0)
    assert all(leaf.is_contiguous() and not leaf.requires_grad for leaf in fg.tree.leaves(found))

    monkeypatch.setattr(inductor, "_compile", None)
    again = small_dcgan("require")
    resumed = train(again, fg.load_checkpoint(tmp_path / "half.safetensors", again.init()), 3)
    fg.testing.assert_trees_close(resumed, found, rtol=0, atol=0)


def test_without_a_cxx_compiler_it_warns_once_and_trains(tmp_path):
    script = """
import torch, funcgan as fg
game = fg.recipes.gan(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1), (2,))
state, info = game.step(game.init(), torch.randn(4, 2))
print(game.compiled, sorted(info))
"""
    env = os.environ | {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("False") and "generator/loss" in done.stdout
    assert done.stderr.count("no C++ compiler") == 1
