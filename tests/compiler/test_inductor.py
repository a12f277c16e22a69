"""Steps that really are compiled."""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgan as fg
from funcgan._compiler import backends
from funcgan._compiler.cpu import cache, inductor, small_buffers
from funcgan.errors import FuncganWarning


def small_dcgan(compile):
    torch.manual_seed(0)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(4, 6, 4, bias=False), nn.BatchNorm2d(6, affine=False), nn.ReLU()),
        *(nn.ConvTranspose2d(6, 1, 4, 2, 1, bias=False), nn.Tanh()),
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
        game.prepare(game.init(), torch.rand(8, 1, 8, 8))  # One graph is built while the other is traced.
    with fg.testing.max_compiles(0):
        halfway, _ = train(game, game.init(), 3)
        fg.save_checkpoint(halfway, tmp_path / "half.safetensors")
        found = train(game, halfway, 3)
        fg.testing.assert_pure(game.step, halfway, torch.rand(8, 1, 8, 8))
        frozen, _ = train(game, game.set(halfway, critic_lr=0.0, penalty_weight=1.0), 1)
    assert game.compiled
    fg.testing.assert_trees_close(found, expected, rtol=1e-3, atol=1e-5)
    fg.testing.assert_trees_close(frozen.params["critic"], halfway.params["critic"], rtol=0, atol=0)
    assert all(leaf.is_contiguous() and not leaf.requires_grad for leaf in fg.tree.leaves(found))

    monkeypatch.setattr(inductor, "compile_graph", None)
    again = small_dcgan("require")
    resumed = train(again, fg.load_checkpoint(tmp_path / "half.safetensors", again.init()), 3)
    fg.testing.assert_trees_close(resumed, found, rtol=0, atol=0)


@pytest.fixture(scope="module")
def fresh_caches(tmp_path_factory):
    """The result and the messages of each stage of `fresh_caches.py`."""
    folder, script = tmp_path_factory.mktemp("fresh"), Path(__file__).with_name("fresh_caches.py")
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    env = os.environ | {
        "CXX": str(folder / Path(compiler).name),  # It does not exist until the script links to it.
        "PYTHONPATH": str(script.parents[2]),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_VEC_ISA_OK": "0",  # Trying vector instructions takes most of a small build's time.
    }
    done = subprocess.run([sys.executable, script, compiler], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: stage for line in done.stdout.splitlines() for name, stage in json.loads(line).items()}


@pytest.mark.slow
def test_without_a_cxx_compiler_it_warns_once_and_trains(fresh_caches):
    assert fresh_caches["no compiler"]["result"] == [False, ["a/loss", "b/loss"]]
    assert fresh_caches["no compiler"]["messages"].count("no C++ compiler") == 1


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(fresh_caches):
    stages = [fresh_caches[name] for name in ("empty", "killed", "truncated", "repaired")]
    assert [stage["result"] for stage in stages] == [-1] * 4
    assert ["compiling" in stage["messages"] for stage in stages] == [True, True, True, False]


@pytest.fixture(params=["direct", "torch.compile"])
def backend(request):
    if request.param == "torch.compile":
        request.getfixturevalue("public_backend")


@pytest.mark.slow
@pytest.mark.private_api
def test_numbers_draws_value_checks_and_unshared_results(backend):
    """All in one function, since each compile takes seconds."""

    def function(table, labels, level, index, key, scale):
        table = table.detach().requires_grad_()
        logits = F.embedding(labels[0], table) + F.one_hot(labels[1], 3) + fg.random.normal(key, (4, 3))
        loss = F.cross_entropy(logits, labels[2]) + F.binary_cross_entropy(level, level)
        (gradient,), table = torch.autograd.grad(loss, table), table.detach()
        drawn = (table[0][index] * scale + torch.rand(2)).sum()
        return table.clone(), table.clone(), loss.detach(), gradient, drawn, 7 // index

    labels, index = torch.tensor([[0, 1, 2, 0], [0, 1, 2, 0], [-100, 1, 2, 0]]), torch.tensor([-3, 2])
    given = {"table": torch.randn(3, 3), "labels": labels, "level": torch.tensor(0.5), "index": index}
    given |= {"key": fg.random.key(1), "scale": 1.0}
    fast = fg.jit(function, compile="require")
    with fg.testing.max_compiles(1):
        for scale in (0.5, 2.0):
            torch.manual_seed(1)
            found = fast(**given | {"scale": scale})
            torch.manual_seed(1)
            fg.testing.assert_trees_close(found, function(**given | {"scale": scale}))
    assert len({tensor.data_ptr() for tensor in (given["table"], *found)}) == 7
    for row, label in itertools.product(range(3), (-1, 3, 2**40)):
        spoiled = labels.clone()
        spoiled[row, 1] = label
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|Class values"):
            fast(**given | {"labels": spoiled})
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        fast(**given | {"level": torch.tensor(1.5)})
    with pytest.raises(IndexError):
        fast(**given | {"index": index - 1})
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(**given | {"index": index * 0})


@pytest.mark.slow
def test_the_public_backend_has_no_limit_on_the_number_of_graphs(monkeypatch):
    monkeypatch.setattr(backends, "DIRECT_ENTRY", ())
    monkeypatch.setattr(torch, "compile", functools.partial(compile_without_code, torch.compile))
    for count in range(12):
        assert fg.jit(lambda x, n=count: x + n, compile="require")(torch.zeros(())) == count


def compile_without_code(compile, function, options, **settings):
    return compile(function, backend="eager", **settings)


@pytest.mark.slow
@pytest.mark.private_api
def test_a_renamed_option_is_reported_and_the_graph_still_runs(backend, monkeypatch):
    monkeypatch.setattr(backends, "options", lambda device: {"renamed": True})
    monkeypatch.setattr(inductor, "_options", lambda ignore_cache: {"renamed": True})
    with pytest.warns(FuncganWarning, match="renamed.*op by op"):
        assert fg.jit(lambda x: x * 41)(torch.ones(())) == 41


def test_without_torchs_tracer_it_runs_eagerly(monkeypatch):
    monkeypatch.setitem(sys.modules, "funcgan._compiler.building", None)
    with pytest.warns(FuncganWarning, match="runs eagerly"):
        assert fg.jit(torch.neg)(torch.ones(())) == -1


@pytest.mark.slow
@pytest.mark.private_api
@pytest.mark.skipif(not torch.__version__.startswith(backends.DIRECT_ENTRY), reason="not entered directly")
def test_the_shortcuts_through_inductor_still_apply_to_this_torch(monkeypatch):
    """If torch changed under either of them, a step would stay right, and only be slower."""
    from torch._functorch import aot_autograd

    analysed, drivers, tag = [], [], uuid.uuid4().hex
    analyse, move = aot_autograd.run_functionalized_fw_and_collect_metadata, small_buffers.moved_to_stack
    monkeypatch.setattr(cache, "digest", lambda _: tag)  # No cache has this graph.
    monkeypatch.setattr(small_buffers, "moved_to_stack", lambda x: drivers.append(move(x)) or drivers[-1])
    monkeypatch.setattr(
        aot_autograd,
        "run_functionalized_fw_and_collect_metadata",
        lambda function, **options: analysed.append(function.__module__) or analyse(function, **options),
    )
    x = torch.linspace(-1, 1, 12).view(3, 4)
    found = fg.jit(lambda x: x / x.exp().sum(), compile="require")(x)
    torch.testing.assert_close(found, x / x.exp().sum())
    assert analysed.count(inductor.__name__) == 1 and "OnStack buf" in drivers[0]
