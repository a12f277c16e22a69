"""The benchmark's baselines compute what funcgan computes, and its check can tell when they do not."""

import dataclasses
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def _on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


@pytest.mark.parametrize(
    ("name", "steps"),
    [("mlp-small", 5), ("dcgan-norm", 5), ("stylegan2", 1), ("dcgan-r1", 1), ("dit-64-r1", 1)],
)
def test_the_hand_written_loop_makes_the_same_update(name, steps):
    from routes import ByHand, Funcgan, check_same, recorded_draws
    from workloads import WORKLOADS

    workload, cpu = dataclasses.replace(WORKLOADS[name], batch_size=4), torch.device("cpu")
    ours = Funcgan(workload, cpu, compile=False)
    ours.step()
    with recorded_draws() as draws:
        update = ours.update(steps)
    assert check_same(name, update, ByHand(workload, cpu, name != "mlp-small").update(steps, draws)) < 0.02
    longer = {net: (1.05 * change, moment) for net, (change, moment) in update.items()}
    with pytest.raises(SystemExit, match="does not compute"):
        check_same(name, longer, update)
    with pytest.raises(SystemExit, match="does not compute"):
        check_same(
            name,
            update,
            ByHand(workload, cpu).update(steps, [-draws[0], *draws[1:]]),
        )


@pytest.mark.parametrize("adapters", [True, False])
def test_the_loop_for_a_pretrained_net_makes_the_same_update(adapters, monkeypatch):
    import large

    monkeypatch.setattr(large, "LAYERS", 2)
    large.check_same(4, torch.randn(3, 4), adapters)
    monkeypatch.setattr(large.Loop, "step", lambda loop, x: None)
    with pytest.raises(SystemExit, match="does not compute"):
        large.check_same(4, torch.randn(3, 4), adapters)


def test_peak_memory_can_count_the_last_part_alone():
    import measure

    def task():
        held = [torch.zeros(250_000), torch.zeros(750_000)]
        held.pop()
        with torch.autograd.profiler.record_function(measure.COUNTED):
            torch.zeros(125_000)

    assert measure.peak_megabytes(task) == pytest.approx(1.5, abs=0.01)


def test_peak_memory_counts_what_is_held_at_once():
    import measure

    def task():
        held = [torch.zeros(250_000), torch.zeros(250_000)]
        held.clear()
        torch.zeros(125_000)

    assert measure.peak_megabytes(task) == pytest.approx(2.0, abs=0.01)


def test_freeing_what_an_earlier_task_made_does_not_lower_a_peak():
    import measure

    held = []
    measure.peak_megabytes(lambda: held.append(torch.zeros(250_000)))
    assert measure.peak_megabytes(lambda: (held.clear(), torch.zeros(500_000))) == pytest.approx(2, abs=0.01)


def test_only_products_count_toward_their_share():
    import measure

    x = torch.ones(1, 1, 8, 8)
    assert measure._seconds_in_products(lambda: x.sin().sum().to(torch.int8)) == 0
    for product in (torch.matmul, torch.conv2d):
        assert measure._seconds_in_products(lambda product=product: product(x, x)) > 0
