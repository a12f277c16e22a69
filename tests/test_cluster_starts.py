"""The short starts of examples/cluster_gan.py."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from examples import cluster_gan


def test_coherence_is_the_entropy_of_clusters_that_cut_no_neighbours():
    groups = np.repeat(range(3), 20)
    rows = torch.eye(3)[groups] + 0.01 * torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
    assert cluster_gan.coherence(rows, groups) == pytest.approx(math.log(3))
    assert cluster_gan.coherence(rows, groups * 0) == 0
    assert cluster_gan.coherence(rows, np.arange(60) % 3) < 0.1


def test_the_most_coherent_start_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_gan, "coherence", mock.Mock(side_effect=[0.1, 0.9, 0.5]))
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(40, 3)))
    out, starts = tmp_path / "run", ("--starts", 3, "--start-steps", 5, "--noise", 0.3)
    cluster_gan.main(["--data", tmp_path / "rows.npy", "--out", out, "--no-compile", "--steps", 6, *starts])

    def encoder(stage):
        tensors = load_file(out / stage / "checkpoint.safetensors")
        names = sorted(name for name in tensors if name.startswith("params") and "encoder" in name)
        return torch.cat([tensors[name].flatten() for name in names])

    # The sixth step moves the critic alone.
    assert [torch.equal(encoder(""), encoder(f"start-{index}")) for index in range(3)] == [False, True, False]
    assert json.loads((out / "summary.json").read_text())["start"] == 1


def test_starts_must_be_shorter_than_the_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cluster_gan.main(["--out", tmp_path, "--starts", 2, "--steps", 100])
    assert "fewer --start-steps" in capsys.readouterr().err
