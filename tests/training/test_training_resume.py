import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from training_kit import assert_identical, contents, points, rows, signal_at, stylegan2, train, wgan

import funcgan as fg
from funcgan.errors import FuncganError, FuncganWarning, InputError

CHECKPOINT = "checkpoint.safetensors"
FIXTURE = Path(__file__).parent / "run_v1"


def test_stopping_and_extending_give_the_same_state_and_log(tmp_path, compile):
    game = wgan(compile=compile, ema=fg.Ema())
    expected = train(game, tmp_path / "whole", 15)
    train(game, tmp_path / "parts", 5)
    signal_at(game, 9, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(game, tmp_path / "parts", 15)
    assert fg.load_checkpoint(tmp_path / "parts", game.init()).step == 10
    assert_identical(train(game, tmp_path / "parts", 15), expected)
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    assert (tmp_path / "parts/samples.png").read_bytes() == (tmp_path / "whole/samples.png").read_bytes()
    assert (fg.horizon(tmp_path / "parts", 15), fg.horizon(tmp_path / "new", 15)) == (5, 15)


def test_stylegan2_resumes_exactly_with_ema_ada_lazy_phases_and_fp16(tmp_path):
    augment = fg.recipes.Augment(0.3, target=0.6, every=2, ramp_steps=20)
    data = fg.data.Batches(points(10, (1, 16, 16)), 4)
    expected = train(stylegan2(precision="fp16", augment=augment), tmp_path / "whole", 5, data)
    for steps in (3, 5):
        state = train(stylegan2(precision="fp16", augment=augment), tmp_path / "parts", steps, data)
    assert_identical(state, expected)
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    assert state.variables["path_mean"] > 0 and state.variables["augment_strength"] != 0.3


def test_a_finished_run_is_left_alone_unless_its_summary_is_missing(tmp_path):
    expected, before = train(wgan(), tmp_path, 6), contents(tmp_path)
    for steps in (6, 3):
        assert_identical(train(wgan(), tmp_path, steps), expected)
        assert contents(tmp_path) == before
    (tmp_path / "summary.json").unlink()
    train(wgan(), tmp_path, 6)
    assert contents(tmp_path) == before


def test_a_failed_extension_leaves_the_shorter_run_recoverable(tmp_path):
    train(wgan(), tmp_path, 6)
    expected = rows(tmp_path)
    with pytest.raises(ZeroDivisionError):
        train(wgan(), tmp_path, 12, callbacks=[lambda state, row: 1 / 0])
    train(wgan(), tmp_path, 6)
    assert rows(tmp_path) == expected


def test_a_state_in_hand_goes_on_with_its_changes(tmp_path):
    game = wgan()
    changed = game.set(train(game, tmp_path, 4), critic_lr=0.01)
    assert_identical(train(game, tmp_path, 8, state=changed), train(game, None, 8, state=changed))


def test_resuming_an_own_iterable_says_so(tmp_path):
    train(wgan(), tmp_path, 2, [points(8)])
    with pytest.warns(FuncganWarning, match="cannot be restored"):
        assert train(wgan(), tmp_path, 4, [points(8)]).step == 4


def test_a_full_disk_at_any_write_loses_only_the_steps_since_the_last_save(tmp_path, monkeypatch):
    game, calls, fails_at = linear(), [], None

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == fails_at:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    expected = train(game, tmp_path / "whole", 14)
    for fails_at in range(1, len(calls) + 1):
        calls.clear()
        out = tmp_path / str(fails_at)
        with pytest.raises(FuncganError, match=r"No space left.*Free some space"):
            train(game, out, 14)
        assert not list(out.glob("*.partial"))
        if not (out / CHECKPOINT).exists() or fg.load_checkpoint(out, game.init()).step < 14:
            with open(out / "metrics.jsonl", "a") as log:
                log.write('{"step": 1')
        assert_identical(train(game, out, 14), expected)
        assert rows(out) == rows(tmp_path / "whole")
        assert (out / "summary.json").exists()


def linear():
    phase = fg.Phase("main", lambda ctx, batch: {"net": ctx.net("net")(batch).square().mean()}, "net")
    players = {"net": fg.Player("net", fg.optim.adam(0.1))}
    return fg.Game({"net": torch.nn.Linear(2, 1)}, players, [phase], compile=False)


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ({}, {"settings": {"name": "b"}}, 'settings.name was "a", and is now "b"'),
        ({}, {"data": fg.data.Batches(points(), 4)}, "batch_size was 8, and is now 4"),
        ({}, {"data": fg.data.Batches(points(40), 8)}, "count was 50"),
        ({"n_critic": 3}, {}, "generator.every was 2"),
        ({"precision": "bf16"}, {}, "precision was"),
        ({"penalty_weight": 1.0}, {}, "penalty_weight was 10.0"),
        ({"critic_optimizer": fg.optim.adam(0.5, (0.5, 0.9))}, {}, "critic_lr was 0.0001"),
        ({"width": 4}, {}, r"other nets.*float32 \[8, 3\] there"),
    ],
)
def test_changed_settings_are_refused(tmp_path, game, options, message):
    train(wgan(), tmp_path, 1, settings={"name": "a"}, notes={"host": "one"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        train(wgan(**game), tmp_path, 8, **{"settings": {"name": "a"}} | options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[:-9], "damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'horizon\\": 2', b'horizon\\": 3'), "checksum"),
        (lambda content: content.replace(b'version\\": 1', b'version\\": 2'), "version 2.*Upgrade"),
        (lambda content: safetensors.torch.save({"x": torch.zeros(1)}), "not a funcgan checkpoint"),
    ],
)
def test_unusable_checkpoints_are_refused(tmp_path, damage, message):
    train(linear(), tmp_path, 2)
    (tmp_path / CHECKPOINT).write_bytes(damage((tmp_path / CHECKPOINT).read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        train(linear(), tmp_path, 8)
    assert contents(tmp_path) == before


def test_a_folder_in_use_is_refused(tmp_path):
    def second(state, row):
        with pytest.raises(InputError, match="Another process"):
            train(linear(), tmp_path, 8)
        return {"refused": 1}

    train(linear(), tmp_path, 4, callbacks=[second])
    assert rows(tmp_path)[0]["refused"] == 1


def test_save_load_and_starting_from_weights(tmp_path):
    game = wgan(ema=fg.Ema())
    state = train(game, None, 3)
    state = state.replace(ema={"generator": state.ema["generator"] | {"params": state.params["generator"]}})
    fg.save_checkpoint(state, tmp_path / "shared.safetensors")
    assert_identical(fg.load_checkpoint(tmp_path / "shared.safetensors", game.init()), state)
    other = wgan(n_critic=4, critic_optimizer=fg.optim.sgd(0.1))
    for nets in (("generator", "critic"), ("critic",)):
        started = fg.init_from(other, tmp_path / "shared.safetensors", seed=2, nets=nets)
        assert_identical(started, other.init(2, weights={net: game.module(state, net) for net in nets}))
    with pytest.raises(InputError, match="other nets"):
        fg.init_from(wgan(width=4), tmp_path / "shared.safetensors")
    with pytest.raises(InputError, match="no checkpoint"):
        fg.load_checkpoint(tmp_path, state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_run_moves_between_cpu_and_cuda(tmp_path):
    for steps, device in ((3, "cpu"), (6, "cuda"), (9, "cpu")):
        generator, critic = (net.to(device) for net in fg.nets.default_pair((2,), 3, width=8))
        state = train(fg.recipes.wgan_gp(generator, critic, (3,), compile=False), tmp_path, steps)
        assert state.key.device.type == device and state.optimizers["critic"]["count"] == steps


def test_the_version_1_run_opens_resumes_and_samples(tmp_path):
    """Never regenerate run_v1: it stands for the run folders that users have."""
    out = shutil.copytree(FIXTURE, tmp_path / "run")
    game = wgan(width=2, ema=fg.Ema())
    state = fg.load_checkpoint(out, game.init())
    expected = torch.tensor(json.loads((out / "expected_samples.json").read_text()))
    assert state.step == 6
    torch.testing.assert_close(game.sample(state, 3), expected)
    fg.cli.main(["sample", out, "--count", 3, "--device", "cpu"])
    torch.testing.assert_close(torch.tensor(fg.data.load(out / "generated.csv").values).float(), expected)
    assert_identical(train(game, out, 9), train(game, None, 9, state=state))
    assert [row["step"] for row in rows(out)] == [4, 8, 9]


def test_a_checkpoint_has_the_bytes_that_safetensors_would_write(tmp_path):
    row = torch.arange(6.0)
    odd = {"é": row, "same": row, "strided": row[::2], "one": row[::2][1:2], "none": row[:0], "flag": row > 2}
    state = wgan().init().replace(variables=odd | {"half": row.bfloat16(), "complex": (row * 1j).conj()})
    fg.save_checkpoint(state, path := tmp_path / "state.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        expected = safetensors.torch.save(safetensors.torch.load_file(path), file.metadata())
    assert path.read_bytes() == expected
    assert_identical(fg.load_checkpoint(path, state), state)
