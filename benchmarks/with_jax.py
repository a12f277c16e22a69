"""The same WGAN-GP step in JAX and optax, from the same nets: `pip install ".[benchmark]"`.

Images are NHWC, which XLA prefers on a CPU, and the state is donated.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from by_hand import N_CRITIC
from routes import Update, flat
from torch import Tensor, nn
from workloads import Block, Workload, build

_TO_HWIO = {nn.Conv2d: (2, 3, 1, 0), nn.ConvTranspose2d: (2, 3, 0, 1)}


def _array(tensor: Tensor) -> Any:
    return jnp.array((tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).detach().numpy())


def _params(layer: Any) -> list[Any]:
    """Nested lists, in the order of `parameters()`."""
    if type(layer) in _TO_HWIO:
        return [jnp.array(layer.weight.detach().permute(_TO_HWIO[type(layer)]).numpy()), _array(layer.bias)]
    return [*map(_array, layer.parameters(recurse=False)), *map(_params, layer.children())]


def _flat_as_torch(net: nn.Module, params: Any) -> Tensor:
    orders = [_TO_HWIO.get(type(layer)) for layer in net.modules() for _ in layer.parameters(recurse=False)]
    leaves = zip(map(np.array, jax.tree.leaves(params)), orders, strict=True)
    return flat(
        [torch.tensor(x.transpose(np.argsort(order)) if order and x.ndim == 4 else x) for x, order in leaves]
    )


def _pool(x: Any) -> Any:
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).mean((2, 4))


def _apply(layer: Any, params: Any, x: Any) -> Any:
    convolve = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    match layer:
        case nn.Sequential():
            for child, own in zip(layer, params, strict=True):
                x = _apply(child, own, x)
            return x
        case Block():
            inner = jax.nn.leaky_relu(_apply(layer.first, params[0], x), 0.2)
            inner = jax.nn.leaky_relu(_apply(layer.second, params[1], inner), 0.2)
            return _pool(inner) + _apply(layer.skip, params[2], _pool(x))
        case nn.Linear():
            return x @ params[0].T + params[1]
        case nn.Conv2d():
            return convolve(x, params[0], layer.stride, [(pad, pad) for pad in layer.padding]) + params[1]
        case nn.ConvTranspose2d():
            padding = [(layer.kernel_size[0] - 1 - int(layer.padding[0]),) * 2] * 2
            return convolve(x, params[0][::-1, ::-1], (1, 1), padding, lhs_dilation=layer.stride) + params[1]
        case nn.InstanceNorm2d():
            centered = x - x.mean((1, 2), keepdims=True)
            return (
                centered * jax.lax.rsqrt((centered**2).mean((1, 2), keepdims=True) + 1e-5) * params[0]
                + params[1]
            )
        case nn.LeakyReLU():
            return jax.nn.leaky_relu(x, layer.negative_slope)
        case nn.Flatten():
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return {nn.ReLU: jax.nn.relu, nn.Tanh: jnp.tanh}[type(layer)](x)


class Jax:
    def __init__(self, workload: Workload) -> None:
        generator, critic, real = build(workload, torch.device("cpu"))
        self.nets, self.real = {"generator": generator, "critic": critic}, _array(real)
        adam = optax.adam(1e-4, 0.5, 0.9)
        self.state = {name: (_params(net), adam.init(_params(net))) for name, net in self.nets.items()}
        self.key = jax.random.key(0)
        latent_shape = _array(torch.empty(len(real), *workload.latent_shape)).shape

        def descend(own: Any, loss: Any) -> Any:
            updates, moments = adam.update(jax.grad(loss)(own[0]), own[1])
            return optax.apply_updates(own[0], updates), moments

        def critic_step(own: Any, other: Any, real: Any, latents: Any, mix: Any) -> Any:
            fake, mix = _apply(generator, other, latents), mix.reshape(-1, *[1] * (real.ndim - 1))

            def loss(params: Any) -> Any:
                score = functools.partial(_apply, critic, params)
                slopes = jax.grad(lambda x: score(x).sum())(mix * real + (1 - mix) * fake)
                penalty = jnp.mean((jnp.linalg.norm(slopes.reshape(len(real), -1), axis=1) - 1) ** 2)
                return 10 * penalty + score(fake).mean() - score(real).mean()

            return descend(own, loss)

        def generator_step(own: Any, other: Any, real: Any, latents: Any, mix: Any) -> Any:
            return descend(
                own, lambda params: -_apply(critic, other, _apply(generator, params, latents)).mean()
            )

        def keyed(step: Any, own: Any, other: Any, real: Any, key: Any) -> Any:
            key, first, second = jax.random.split(key, 3)
            noise = jax.random.normal(first, latent_shape), jax.random.uniform(second, (len(real),))
            return step(own, other, real, *noise), key

        self._steps = {"critic": critic_step, "generator": generator_step}
        self._keyed = {
            name: jax.jit(functools.partial(keyed, f), donate_argnums=0) for name, f in self._steps.items()
        }

    def _arguments(self, net: str) -> tuple[Any, ...]:
        return self.state[net], self.state["critic" if net == "generator" else "generator"][0], self.real

    def _run(self, *nets: str) -> None:
        for net in nets:
            self.state[net], self.key = self._keyed[net](*self._arguments(net), self.key)
        self.key.block_until_ready()

    def step(self) -> None:
        self._run("critic")

    def cycle(self) -> None:
        self._run(*["critic"] * N_CRITIC, "generator")

    def update(self, steps: int, draws: list[Tensor]) -> Update:
        noise, given = map(_array, draws), {name: jax.jit(step) for name, step in self._steps.items()}
        for _ in range(steps):
            self.state["critic"] = given["critic"](*self._arguments("critic"), next(noise), next(noise))
        self.state["generator"] = given["generator"](*self._arguments("generator"), next(noise), None)
        return {
            name: (
                _flat_as_torch(net, self.state[name][0]) - flat(list(net.parameters())),
                _flat_as_torch(net, self.state[name][1][0].mu),
            )
            for name, net in self.nets.items()
        }
