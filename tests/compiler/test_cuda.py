"""CUDA. The first two tests need no GPU."""

import subprocess
import sys

import pytest
import torch

import funcgan as fg
from funcgan._compiler import cuda_graphs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Without a GPU, autograd refuses even fake CUDA tensors. So those trace everything but the backward passes,
# and a dummy accelerator traces whole phases. Both patch torch for good, so each has a process of its own.
FAKE_DEVICES = {
    "cuda": """
torch.autograd.grad = lambda outputs, inputs, *args, **kwargs: [
    x * 1 for x in ([inputs] if torch.is_tensor(inputs) else inputs)
]
""",
    "dummy": """
torch.utils.backend_registration._setup_privateuseone_for_python_backend("dummy")
torch.dummy.get_amp_supported_dtype = lambda: [torch.float16]
library = torch.library.Library("_", "IMPL")
library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.autograd.set_multithreading_enabled(False)
""",
}
FAKE_RUN = """
import funcgan as fg
from torch._subclasses.fake_tensor import FakeTensorMode
from funcgan._compiler import trace
from funcgan._packing import pack, unpack

generator, critic = fg.nets.default_pair((1, 16, 16), 4, width=4)
options = {"precision": "fp16", "ema": fg.Ema(), "augment": fg.recipes.Augment(target=0.6)}
game = fg.recipes.wgan_gp(generator, critic, (4,), **options)
layout, tensors = pack((game.init(), torch.zeros(4, 1, 16, 16), torch.tensor(0), torch.tensor(0)))
with FakeTensorMode():
    inputs = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in tensors]
for stage in game._stages:
    run = lambda *flat: fg.tree.leaves(stage.traced(*unpack((layout, flat))))
    graph, constants = trace.trace(run, inputs)
    values = fg.tree.leaves([node.meta.get("val") for node in graph.graph.nodes])
    print(stage.name, len(constants), sorted({value.device.type for value in values}))
"""


@pytest.mark.parametrize("device", FAKE_DEVICES)
def test_on_fake_device_tensors_no_phase_touches_the_host(device):
    if device == "cuda" and torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch, but no GPU")
    code = f"import torch\ndevice = '{device}:0'{FAKE_DEVICES[device]}{FAKE_RUN}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines() == [
        f"{name} 0 ['{device}']" for name in ("critic", "generator", "generator_ema")
    ]


def test_a_replay_never_overwrites_earlier_results(monkeypatch):
    def capture(kernel, inputs):
        outputs = kernel(list(inputs))
        return lambda: [
            old.copy_(new) for old, new in zip(outputs, kernel(list(inputs)), strict=True)
        ], outputs

    monkeypatch.setattr(cuda_graphs, "_capture", capture)
    start = [torch.zeros(2), torch.tensor(0)]
    step = cuda_graphs.replayed(lambda tensors: [tensor + 1 for tensor in tensors], start)
    first = step(start)
    second = step(first)
    assert [[x.tolist() for x in state] for state in (start, first, second)] == [
        [[i, i], i] for i in range(3)
    ]


def make(device, **options):
    torch.manual_seed(0)
    generator, critic = (net.to(device) for net in fg.nets.default_pair((1, 16, 16), 4, width=8))
    sgd = {f"{name}_optimizer": fg.optim.sgd(1e-3) for name in ("generator", "critic")}
    return fg.recipes.wgan_gp(generator, critic, (4,), n_critic=1, **sgd, **options)


@needs_gpu
@pytest.mark.parametrize(
    ("precision", "graphs"), [("fp32", "0"), ("fp32", "1"), ("bf16", "1"), ("fp16", "0")]
)
def test_a_compiled_cuda_step_equals_the_cpus_with_no_sync(precision, graphs, monkeypatch):
    monkeypatch.setenv("FUNCGAN_CUDA_GRAPHS", graphs)
    cpu, cuda = make("cpu", compile=False), make("cuda", compile="require", precision=precision)
    batch = torch.rand(8, 1, 16, 16)
    on_device = batch.cuda()
    held, info = cuda.step(cuda.init(), on_device)
    snapshot = fg.tree.map(torch.clone, held)
    torch.cuda.set_sync_debug_mode("error")
    try:
        cuda.step(cuda.step(held, on_device)[0], on_device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    fg.testing.assert_trees_close(held, snapshot, rtol=0, atol=0)
    expected = cpu.step(cpu.init(), batch)[1]["critic/loss"].item()
    assert info["critic/loss"].item() == pytest.approx(expected, rel=0.01 if precision == "fp32" else 0.1)


@needs_gpu
def test_a_checkpoint_moves_between_cpu_and_cuda(tmp_path):
    cpu, cuda = make("cpu", compile=False), make("cuda", compile=False)
    state, _ = cuda.step(cuda.init(), torch.rand(8, 1, 16, 16, device="cuda"))
    fg.save_checkpoint(state, tmp_path / "state.safetensors")
    on_cpu = fg.load_checkpoint(tmp_path / "state.safetensors", cpu.init())
    fg.testing.assert_trees_close(on_cpu, fg.tree.map(torch.Tensor.cpu, state), rtol=0, atol=0)
