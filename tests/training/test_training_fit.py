import json
import signal
import threading

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from training_kit import assert_identical, points, rows, train, wgan

import funcgan as fg
from funcgan.errors import DivergedError, InputError


def linear_game(loss, lr=0.1, **options):
    player = fg.Player("net", fg.optim.sgd(lr))
    phases = [fg.Phase("main", loss, "net")]
    return fg.Game({"net": nn.Linear(2, 1)}, {"net": player}, phases, compile=False, **options)


def fit_loss(ctx, batch):
    error = ctx.net("net")(batch).float().square().mean()
    ctx.log(error=error)
    return {"net": error}


def test_fit_equals_a_loop_of_steps_and_logs_window_means(tmp_path, compile):
    game = wgan(compile=compile)
    state, infos = game.init(), []
    for _, batch in zip(range(10), fg.data.Batches(points(), 8), strict=False):
        state, info = game.step(state, batch)
        infos.append(info)
    assert_identical(train(game, tmp_path, 10), state)
    assert_identical(fg.load_checkpoint(tmp_path, game.init()), state)
    assert [row["step"] for row in rows(tmp_path)] == [4, 8, 10]
    for name in ("critic/penalty", "generator/loss"):
        values = [float(info[name]) for info in infos[4:8] if name in info]
        assert rows(tmp_path)[1][name] == pytest.approx(sum(values) / len(values))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["compiled"] is bool(compile)
    assert summary.items() >= rows(tmp_path)[-1].items()


@pytest.mark.parametrize("shape", [(2,), (5,), (1, 8, 8), (3, 4, 6), (2, 3)])
def test_pictures_for_each_kind_of_sample(tmp_path, shape):
    train(wgan(shape=shape), tmp_path, 6, fg.data.Batches(points(shape=shape), 8))
    assert sorted(p.name for p in (tmp_path / "samples").iterdir()) == [f"step_{n:09}.png" for n in (4, 6)]
    for name in ("samples.png", "losses.png"):
        darkest, lightest = Image.open(tmp_path / name).convert("L").getextrema()
        assert darkest < lightest
    assert (tmp_path / "samples.csv").exists() == (len(shape) == 1)


def test_callbacks_add_figures_and_tensorboard_gets_them(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    callbacks = [lambda state, row: {"twice": torch.tensor(2 * state.step)}, lambda state, row: row.clear()]
    for steps in (6, 8):
        train(wgan(), tmp_path, steps, callbacks=callbacks, tensorboard=True)
    assert [row["twice"] for row in rows(tmp_path)] == [8, 16]
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("twice")] == [(4, 8), (8, 16)]


def test_own_iterables_repeat_and_nests_keep_their_structure():
    game = wgan()
    expected = train(game, None, 5, list(points(16).split(8)))
    assert_identical(train(game, None, 5, DataLoader(points(16), 8)), expected)
    assert_identical(train(game, None, 5, [part.numpy() for part in points(16).split(8)]), expected)

    def loss(ctx, batch):
        assert [len(part) for part in (*batch["pair"], batch["alone"])] == [3, 3, 5]
        return fit_loss(ctx, batch["alone"])

    nest = {"pair": fg.data.Batches((points(), points()), 3), "alone": fg.data.Batches(points(), 5)}
    assert train(linear_game(loss), None, 3, nest).step == 3


def test_an_iterator_that_runs_out_loses_nothing(tmp_path):
    game = wgan()
    with pytest.raises(InputError, match="ran out"):
        train(game, tmp_path, 9, iter(points(24).split(8)))
    assert fg.load_checkpoint(tmp_path, game.init()).step == 3


def test_divergence_names_the_first_step_and_term_and_keeps_the_checkpoint(tmp_path):
    batches = [points(8)] * 9 + [points(8) * torch.nan]
    game = linear_game(fit_loss)
    with pytest.raises(DivergedError, match=r"step 10, in phase 'main': error is nan\..*step 6 is kept"):
        train(game, tmp_path, 20, batches)
    assert_identical(fg.load_checkpoint(tmp_path, game.init()), train(game, None, 6, batches))


def test_a_non_finite_state_is_never_saved(tmp_path):
    game = linear_game(lambda ctx, batch: {"net": (ctx.net("net")(batch) * 0).sqrt().sum()})
    with pytest.raises(DivergedError, match=r"params/net/weight is not finite at step 1"):
        train(game, tmp_path, 1)
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_fp16_skips_are_left_out_of_the_means_and_a_collapse_stops(tmp_path):
    game = linear_game(fit_loss, lr=0.0, precision="fp16")
    good, bad = points(8), points(8) * torch.nan
    train(game, tmp_path, 4, [good, good, bad, good])
    assert rows(tmp_path)[0]["main/skipped"] == 0.25
    assert rows(tmp_path)[0]["main/error"] == pytest.approx(
        game.step(game.init(), good)[1]["main/error"].item()
    )
    with pytest.raises(DivergedError, match="loss scale of phase 'main' collapsed"):
        train(game, None, 100, [bad])


def test_signal_handlers_are_put_back_and_threads_can_fit():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    train(wgan(), None, 1)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    found = []
    thread = threading.Thread(target=lambda: found.append(train(wgan(), None, 2).step))
    thread.start()
    thread.join()
    assert found == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": points()}, "Batches"),
        ({"data": "digits"}, "load"),
        ({"data": []}, "no batches"),
        ({"data": (fg.data.Batches(points(), 8), points())}, "mixes"),
        ({"steps": 0}, "steps"),
        ({"log_every": 0}, "log_every"),
        ({"callbacks": print}, "list of functions"),
        ({"settings": {"loss": print}}, "JSON"),
        ({"tensorboard": True}, "out="),
        ({"state": "state"}, "game.init"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        train(wgan(), None, **{"steps": 2} | options)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_last_batch_of_one_row_names_its_cure(compile, accumulate):
    nets = fg.nets.mlp([4, 8, 2], batch_norm=True), fg.nets.mlp([2, 8, 1])
    game = fg.recipes.wgan_gp(*nets, (4,), compile=compile, accumulate=accumulate)
    with pytest.raises(InputError, match=r"1 of the usual 8 rows.*drop_last=True"):
        train(game, None, 4, DataLoader(points(17), 8))
    assert train(game, None, 4, DataLoader(points(17), 8, drop_last=True)).step == 4


@pytest.mark.parametrize("batched", [False, True])
def test_a_distributed_sampler_reshuffles_in_every_epoch_and_after_a_resume(batched):
    data, game, seen = points(8), wgan(), []
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    options = (
        {"batch_sampler": BatchSampler(sampler, 8, False)}
        if batched
        else {"sampler": sampler, "batch_size": 8}
    )
    step = game.step
    game.step = lambda state, batch: seen.append(tuple(batch[:, 0].tolist())) or step(state, batch)
    state = train(game, None, 2, DataLoader(data, **options))
    train(game, None, 4, DataLoader(data, **options), state)
    assert len(set(seen)) == 4 and len({tuple(sorted(order)) for order in seen}) == 1
