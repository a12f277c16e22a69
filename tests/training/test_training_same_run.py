"""A run goes on with the data and the loss that it began with, or not at all."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset
from training_kit import assert_identical, contents, points, rows, train, wgan

import funcgan as fg
from funcgan.cli import main
from funcgan.cli._trained import Trained
from funcgan.errors import FuncganWarning, InputError
from funcgan.training import _checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:The position in your own", "ignore:Left out", "ignore:No value"
)

WRAPPERS = {
    "tensor": lambda x: fg.data.Batches(x, 8),
    "array": lambda x: fg.data.Batches(x.numpy(), 8),
    "tensor data set": lambda x: fg.data.Batches(TensorDataset(x), 8),
    "subset": lambda x: fg.data.Batches(Subset(TensorDataset(x), range(40)), 8),
    "loader": lambda x: DataLoader(x, 10),
    "list": lambda x: list(x.split(10)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_changed_values_are_refused(tmp_path, wrap):
    game, changed = wgan(), points()
    changed[33, 1] += 1e-3
    train(game, tmp_path, 1, wrap(points()))
    before = contents(tmp_path)
    with pytest.raises(InputError, match="the data's values differ"):
        train(game, tmp_path, 4, wrap(changed))
    assert contents(tmp_path) == before
    assert train(game, tmp_path, 1, wrap(points())).step == 1


def test_changed_labels_are_refused_and_the_same_values_in_another_form_are_not(tmp_path):
    game, labels = wgan(classes=2), torch.arange(50) % 2
    train(game, tmp_path, 1, fg.data.Batches((points(), labels), 8))
    with pytest.raises(InputError, match="the data's values differ"):
        train(game, tmp_path, 1, fg.data.Batches((points(), 1 - labels), 8))
    strided = points().T.contiguous().T.numpy()
    assert train(game, tmp_path, 1, fg.data.Batches((strided, labels), 8)).step == 1


def gan(loss, recipe=fg.recipes.gan):
    torch.manual_seed(0)
    return recipe(*fg.nets.default_pair((2,), 3, width=4), (3,), loss=loss, compile=False)


def margin(size):
    return fg.losses.Loss(lambda real, fake: (size - real + fake).relu().mean(), lambda _, fake: -fake.mean())


@pytest.mark.parametrize("recipe", [fg.recipes.gan, fg.recipes.unrolled_gan])
def test_a_changed_loss_is_refused_even_when_the_run_is_finished(tmp_path, recipe):
    state = train(gan(fg.losses.minimax, recipe), tmp_path, 1)
    for loss in (fg.losses.non_saturating, margin(1)):
        with pytest.raises(InputError, match="the loss was minimax, and is now"):
            train(gan(loss, recipe), tmp_path, 1)
    assert_identical(train(gan(fg.losses.minimax, recipe), tmp_path, 1), state)


def test_a_loss_of_ones_own_is_known_by_its_values(tmp_path):
    train(gan(margin(1)), tmp_path, 1)
    with pytest.raises(InputError, match="the loss was your own"):
        train(gan(margin(2)), tmp_path, 1)
    assert train(gan(margin(1)), tmp_path, 1).step == 1


def test_a_script_may_hand_its_state_on_to_other_data_and_another_loss(tmp_path):
    def script():
        state = train(gan(fg.losses.hinge), tmp_path, 1)
        return train(gan(fg.losses.minimax), tmp_path, 2, fg.data.Batches(-points(), 8), state)

    with pytest.warns(FuncganWarning, match="goes on from your state, but the data.* and the loss"):
        final = script()
    assert_identical(script(), final)


# Version 0.1.0 made these runs, and `next_rows.json` is what it logged when it went on with them. It read the
# 12-bit scans nearly black, took one page of the stack, and lost the labels to the cover picture.
@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("run_v1_scans"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUNCGAN_CACHE", str(tmp_path / "cache"))
    return json.loads(Path("next_rows.json").read_text())


def test_a_released_run_keeps_its_reading_in_fit(released):
    data = fg.data.load("scans")
    assert data.classes == ("a", "b") and data.batch(range(5)).max() > 0.5
    for steps in (6, 8):
        with pytest.warns(FuncganWarning, match="keeps its data as funcgan 0.1.0 read it"):
            train(wgan(2, data.shape), "fit", steps, fg.data.Batches(data, 4))
    assert rows("fit")[-1] == pytest.approx(released["fit"], rel=1e-4, abs=1e-6)


def test_a_released_run_keeps_its_reading_and_its_flags_on_the_command_line(released, capsys):
    flags = ["--data", "scans", "--no-compile", "--log-every", 5]
    for more in ([*flags, "--steps", 7], ["--steps", 10]):
        main(["train", "wgan-gp", "--out", "command", *more])
        assert "keeps its data as funcgan 0.1.0 read it" in capsys.readouterr().err
    assert rows("command")[-1] == pytest.approx(released["command"], rel=1e-4, abs=1e-6)
    main(["evaluate", "command"])
    assert json.loads(Path("command/evaluation.json").read_text())["real"] == "training data"


def test_a_released_run_on_a_tuple_keeps_its_reading_and_one_on_a_loader_is_told(tmp_path):
    scans = (points(8, (1, 2, 2)) * 2000 + 2000).to(torch.int16)
    labels, game = torch.arange(8) % 2, wgan(2, (1, 2, 2), classes=2)

    def begin(out, data):
        state = train(game, out, 1, data)
        path, _, run, _ = _checkpoint.read(out)
        _checkpoint.write(path, state, {name: run[name] for name in run.keys() - {"seen", "processes"}})

    dark, bright = fg.data.load(scans, value_range=(0, 65535)), fg.data.load(scans)
    begin(tmp_path / "tuple", fg.data.Batches((dark, labels), 4))
    for steps in (2, 3):
        with pytest.warns(FuncganWarning, match="keeps its data"):
            state = train(game, tmp_path / "tuple", steps, fg.data.Batches((bright, labels), 4))
    assert_identical(state, train(game, None, 3, fg.data.Batches((dark, labels), 4)))

    game = wgan(2, (1, 2, 2))
    begin(tmp_path / "loader", DataLoader(dark, 4))
    with pytest.warns(FuncganWarning, match="Your own loader now gives"):
        train(game, tmp_path / "loader", 1, DataLoader(bright, 4))


def test_a_released_run_is_evaluated_on_a_test_split_in_its_own_range(released):
    shutil.copytree("scans", "split/train")
    shutil.copytree("scans/a", "split/test/a")
    real, kind = Trained(Path("command")).real("split")
    assert kind == "test split" and real.batch([0, 1]).max() < -0.8
