import signal
import subprocess
import sys
from pathlib import Path

import pytest
import training_kit
from training_kit import ENV, assert_identical, rows, train, wgan

import funcgan as fg

TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def launch(*args, launcher=()):
    command = [sys.executable, *launcher, training_kit.__file__, *map(str, args)]
    return subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize(
    ("name", "code", "saved"),
    [("SIGTERM", 143, 10), ("SIGINT", -signal.SIGINT, 10), ("SIGKILL", -signal.SIGKILL, 6)],
)
def test_a_signalled_process_resumes_exactly(tmp_path, name, code, saved):
    game, out = wgan(), tmp_path / "parts"
    ended = launch(out, 14, name, 9)
    assert ended.returncode == code, ended.stderr
    assert fg.load_checkpoint(out, game.init()).step == saved
    assert_identical(train(game, out, 14), train(game, tmp_path / "whole", 14))
    assert rows(out) == rows(tmp_path / "whole")
    assert (out / "checkpoint.safetensors").read_bytes() == (
        tmp_path / "whole/checkpoint.safetensors"
    ).read_bytes()


def test_two_ranks_resume_one_process_agree_to_stop_and_survive_a_dead_rank(tmp_path):
    game = wgan()
    train(game, tmp_path, 3)
    stopped = launch(tmp_path, 40, "SIGTERM", 7, launcher=TWO_RANKS)
    assert stopped.returncode != 0 and "lost contact" not in stopped.stderr
    assert fg.load_checkpoint(tmp_path, game.init()).step in range(8, 13), stopped.stderr
    died = launch(tmp_path, 40, "SIGKILL", 21, launcher=TWO_RANKS)
    assert died.returncode != 0 and "lost contact" in died.stderr
    assert fg.load_checkpoint(tmp_path, game.init()).step == 18
    assert train(game, tmp_path, 24).optimizers["critic"]["count"] == 24
    assert [row["step"] for row in rows(tmp_path)] == [4, 8, 12, 16, 20, 24]


def test_ranks_with_folders_and_loaders_of_their_own(tmp_path):
    """One launch runs all of ranks.py, and ends with a Ctrl-C to torchrun itself."""
    command = [sys.executable, *TWO_RANKS, Path(__file__).with_name("ranks.py"), tmp_path]
    ended = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=240)
    assert len(list(tmp_path.glob("*/done"))) == 2, ended.stderr
    assert fg.load_checkpoint(tmp_path / "0/interrupted", wgan().init()).step >= 4
