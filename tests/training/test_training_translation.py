"""The validator and export of nets that take an input, and running them at any size."""

import json

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from training_kit import points, rows

import funcgan as fg
from funcgan._modules.net import Net
from funcgan.errors import FuncganWarning, InputError
from funcgan.training._translator import Translator


def game_of(generator, **options):
    return fg.recipes.pix2pix(generator, nn.Conv2d(1, 1, 1), critic_takes="output", compile=False, **options)


def halving():
    """It gives another size unless each side is a multiple of 4."""
    return nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.ConvTranspose2d(2, 1, 4, 4))


def test_the_log_has_the_error_of_the_average_and_the_picture_its_three_rows(tmp_path):
    x, y = points(12, (3, 8, 8)), points(12, (1, 8, 8)).flip(0)
    game = game_of(nn.Sequential(nn.Conv2d(3, 1, 1), nn.Dropout(), nn.Tanh()), ema=fg.Ema(ramp_up=None))
    validate = fg.validator(game, (x[4:], y[4:]), tmp_path)
    batches, options = fg.data.Batches((x[:4], y[:4]), 2), {"log_every": 1, "progress": False}
    state = fg.fit(game, game.init(), batches, steps=6, out=tmp_path, callbacks=[validate], **options)
    with torch.no_grad():
        outputs = game.module(state, "generator", ema=True)(x[4:])
    assert rows(tmp_path)[-1]["val/error"] == pytest.approx(F.l1_loss(outputs, y[4:]).item(), rel=1e-6)
    with Image.open(tmp_path / "samples.png") as picture:
        assert picture.size == (8 * 66, 3 * 66)
        shown = [picture.getpixel((66 + 1, 66 * row + 1))[0] for row in range(3)]
    assert shown == [round((part[1, 0, 0, 0].item() + 1) * 127.5) for part in (x[4:], outputs, y[4:])]
    assert sorted(int(path.stem[5:]) for path in (tmp_path / "samples").iterdir()) == [1, 2, 3, 5]


def test_unpaired_signals_are_scored_by_their_round_trips():
    a, b = points(5, (1, 9)), points(7, (2, 9))
    there, back = nn.Conv1d(1, 2, 1), nn.Conv1d(2, 1, 1)
    game = fg.recipes.cyclegan(there, back, nn.Conv1d(2, 1, 1), nn.Conv1d(1, 1, 1), compile=False)
    expected = {
        "val/cycle_error": F.l1_loss(back(there(a)), a).item(),
        "val/inverse_cycle_error": F.l1_loss(there(back(b)), b).item(),
    }
    assert fg.validator(game, (a, b))(game.init(), {}) == pytest.approx(expected)


def test_a_validator_refuses_data_that_it_cannot_score():
    game, x = game_of(nn.Conv2d(1, 1, 1)), points(4, (1, 8, 8))
    with pytest.raises(InputError, match="4 inputs but 3 targets"):
        fg.validator(game, (x, x[:3]))
    with pytest.raises(InputError, match="not Batches"):
        fg.validator(game, fg.data.Batches((x, x), 2))
    with pytest.raises(InputError, match=r"targets have \(3, 8, 8\)"):
        fg.validator(game, (x, x.expand(-1, 3, -1, -1)))(game.init(), {})


@pytest.mark.parametrize("size", [(8, 12), (9, 14), (1, 1)])
def test_a_picture_is_padded_for_a_net_that_needs_multiples(size):
    module, x = halving(), points(2, (1, *size))
    net = Net(module)
    expected = module(F.pad(x, (0, 7, 0, 7), "replicate"))[:, :, : size[0], : size[1]]
    torch.testing.assert_close(Translator(net, *net.init())(x, (1, 1)), expected)


class WithOwnLoss(nn.Sequential):
    def forward(self, x):
        return super().forward(x), x.mean()


class Branching(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[2] > 12 else 1)


def exported(folder, module, **options):
    game = game_of(module)
    fg.export(game, game.init(), folder, example=points(1, (1, 8, 8)), **options)
    shape = json.loads((folder / "generator.json").read_text())["input"]["shape"]
    return torch.export.load(folder / "generator.pt2").module(), shape


def test_an_export_takes_any_batch_and_size_and_gives_the_translation_alone(tmp_path):
    module = WithOwnLoss(*halving())
    program, shape = exported(tmp_path, module)
    assert shape == [None, 1, None, None] and (tmp_path / "generator.pt2").stat().st_size < 100_000
    for x in (points(1, (1, 8, 8)), points(5, (1, 20, 12))):
        torch.testing.assert_close(program(x), module(x)[0])


def test_an_export_keeps_the_size_of_a_net_that_has_one_or_branches_on_it(tmp_path):
    dense = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Unflatten(1, (1, 8, 8)))
    assert exported(tmp_path, dense)[1] == [None, 1, 8, 8]
    module, x = Branching(1, 1, 1), points(2, (1, 8, 8))
    with pytest.warns(FuncganWarning, match=r"size \(8, 8\) only"):
        program, shape = exported(tmp_path, module)
    assert shape == [None, 1, 8, 8] and torch.allclose(program(x), module(x))


def test_an_unfit_example_is_refused_before_any_file_is_touched(tmp_path):
    game = game_of(nn.Conv2d(3, 1, 1))
    with pytest.raises(InputError, match="example="):
        fg.export(game, game.init(), tmp_path)
    with pytest.raises(InputError, match=r"cannot take an example of shape \(N, 1, 8, 8\)"):
        fg.export(game, game.init(), tmp_path, example=points(1, (1, 8, 8)))
    assert not list(tmp_path.iterdir())
