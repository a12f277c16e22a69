"""WGAN-GP on a ring of points as two bare functions, from torch.func and `fg.jit` alone."""

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

import funcgan as fg

Params = dict[str, Tensor]
Learner = tuple[Params, object]  # Weights, and their optimiser's state.

LATENT_SIZE, PENALTY_WEIGHT, N_CRITIC = 8, 0.1, 5

torch.manual_seed(0)
generator, critic = fg.nets.mlp([LATENT_SIZE, 64, 64, 2]), fg.nets.mlp([2, 64, 64, 1])
adam = fg.optim.adam(1e-3, (0.5, 0.9))


def generate(weights: Params, key: Tensor, count: int) -> Tensor:
    return functional_call(generator, weights, fg.random.normal(key, (count, LATENT_SIZE)))


def score(weights: Params, samples: Tensor) -> Tensor:
    return functional_call(critic, weights, samples).mean()


def critic_loss(weights: Params, real: Tensor, fake: Tensor, key: Tensor) -> Tensor:
    between = fake.lerp(real, fg.random.uniform(key, (len(real), 1)))
    slopes = vmap(grad(score, argnums=1), in_dims=(None, 0))(weights, between).norm(dim=1)
    return score(weights, fake) - score(weights, real) + PENALTY_WEIGHT * (slopes - 1).square().mean()


def descend(learner: Learner, gradients: Params) -> Learner:
    weights, moments = learner
    updates, moments = adam.update(gradients, moments, weights)
    return fg.optim.apply_updates(weights, updates), moments


@fg.jit
def update_critic(learner: Learner, generator_weights: Params, real: Tensor, key: Tensor) -> Learner:
    latent_key, mix_key = fg.random.split(key)
    fake = generate(generator_weights, latent_key, len(real))
    return descend(learner, grad(critic_loss)(learner[0], real, fake, mix_key))


@fg.jit
def update_generator(learner: Learner, critic_weights: Params, count: int, key: Tensor) -> Learner:
    return descend(learner, grad(lambda w: -score(critic_weights, generate(w, key, count)))(learner[0]))


def start(net: torch.nn.Module) -> Learner:
    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    return weights, adam.init(weights)


def main(steps: int = 20_000) -> float:
    """Trains, and gives the Fréchet distance from the samples to the data."""
    data = fg.data.load("ring")
    maker, judge, root = start(generator), start(critic), fg.random.key(0)
    for step, real in zip(range(steps), fg.data.Batches(data, 64), strict=False):
        critic_key, generator_key = fg.random.split(fg.random.fold_in(root, step))
        judge = update_critic(judge, maker[0], real, critic_key)
        if step % N_CRITIC == N_CRITIC - 1:
            maker = update_generator(maker, judge[0], len(real), generator_key)
    return fg.metrics.frechet_distance(data.batch(range(len(data))), generate(maker[0], root, 4096))


if __name__ == "__main__":
    print(f"Fréchet distance to the data: {main():.4f}")
