"""Makes dropout, `torch.randn` and the like draw from a key, and leave the global generator alone."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from funcgan import random
from funcgan.errors import InputError

T = TypeVar("T")
Arguments = dict[str, Any]


def _dtype(arguments: Arguments, default: torch.dtype) -> torch.dtype:
    given = arguments.get("dtype")  # A schema gives its own default as an integer.
    return given if isinstance(given, torch.dtype) else default


def _like(arguments: Arguments, default: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of a factory's result, or of a `*_like` or in-place op's."""
    if "self" in arguments:
        return arguments["self"].shape, _dtype(arguments, arguments["self"].dtype)
    return arguments["size"], _dtype(arguments, default)


def _uniform(key: Tensor, arguments: Arguments) -> Tensor:
    low, high = arguments.get("from", 0), arguments.get("to", 1)
    unit = random.uniform(key, *_like(arguments, torch.get_default_dtype()))
    return unit if (low, high) == (0, 1) else unit * (high - low) + low


def _normal(key: Tensor, arguments: Arguments) -> Tensor:
    mean, std = arguments.get("mean", 0), arguments.get("std", 1)
    given = [value for value in (mean, std) if isinstance(value, Tensor)]
    if given:
        return random.normal(key, torch.broadcast_tensors(*given)[0].shape, given[0].dtype) * std + mean
    noise = random.normal(key, *_like(arguments, torch.get_default_dtype()))
    return noise if (mean, std) == (0, 1) else noise * std + mean


def _bernoulli(key: Tensor, arguments: Arguments) -> Tensor:
    like = arguments["self"]
    chance: Any = arguments.get("p", like)
    return random.bernoulli(key, like.shape, chance).to(like.dtype)


def _randint(key: Tensor, arguments: Arguments) -> Tensor:
    shape, dtype = _like(arguments, torch.int64)
    return random.randint(key, shape, arguments.get("low", 0), arguments["high"]).to(dtype)


def _exponential(key: Tensor, arguments: Arguments) -> Tensor:
    like = arguments["self"]
    # Zero is kept out: Gumbel noise takes the logarithm of this.
    unit = random.uniform(key, like.shape, torch.promote_types(like.dtype, torch.float32)).clamp_min(2.0**-24)
    return (-(-unit).log1p() / arguments.get("lambd", 1)).to(like.dtype)


def _multinomial(key: Tensor, arguments: Arguments) -> Tensor:
    weights, count = arguments["self"], arguments["num_samples"]
    if not arguments["replacement"]:
        return (weights / _exponential(key, {"self": weights})).topk(count).indices
    edges = weights.cumsum(-1)
    points = random.uniform(key, (*weights.shape[:-1], count), weights.dtype) * edges[..., -1:]
    return torch.searchsorted(edges, points, right=True).clamp_max(weights.shape[-1] - 1)


def _dropout(key: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    values, keep = arguments["input"], 1.0 if arguments["train"] is False else 1 - arguments["p"]
    mask = random.bernoulli(key, values.shape, keep)
    return values * mask * (1 / keep if keep else 0.0), mask


def _rrelu(key: Tensor, arguments: Arguments) -> Tensor:
    values, low, high = arguments["self"], arguments["lower"], arguments["upper"]
    if not arguments["training"]:
        return torch.where(values > 0, values, values * ((low + high) / 2))
    slopes = _uniform(key, {"self": values, "from": low, "to": high})
    return values * arguments["noise"].copy_(torch.where(values > 0, 1, slopes))


_SAMPLERS: dict[str, Callable[[Tensor, Arguments], Any]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _randint),
    "bernoulli": _bernoulli,
    "exponential": _exponential,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "rrelu_with_noise": _rrelu,
    "randperm": lambda key, given: random.permutation(key, given["n"]).to(_dtype(given, torch.int64)),
}


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo, which costs an eager run seconds.


class KeyedDraws(DispatchMode):
    """While active, the n-th random op draws from `fold_in(key(), n)`.

    A dispatch mode, because a function mode misses the dropout inside `MultiheadAttention`.
    """

    def __init__(self, key: Callable[[], Tensor]) -> None:
        super().__init__()
        self._key = key
        self.count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        name, declared = op.overloadpacket.__name__, op._schema.arguments
        arguments = {item.name: item.default_value for item in declared}
        arguments |= {item.name: value for item, value in zip(declared, args, strict=False)} | kwargs
        if arguments.get("dropout_p") == 0:  # Fused attention is tagged random even without dropout.
            return op(*args, **kwargs)
        if name.rstrip("_") not in _SAMPLERS:
            raise InputError(
                f"{name} draws random numbers in a way that cannot be keyed. Build it from torch.rand, "
                "torch.randn or torch.randint, or draw it outside and pass it in the batch."
            )
        drawn = _SAMPLERS[name.rstrip("_")](random.fold_in(self._key(), self.count), arguments)
        self.count += 1
        target = arguments["self"] if name.endswith("_") else arguments.get("out")
        if target is not None:
            return target.copy_(drawn)
        return drawn.to(arguments["device"] or "cpu") if {"size", "n"} & arguments.keys() else drawn


class DrawRouter:
    """Runs a repeatable function under `KeyedDraws`, but spares one that never draws the mode's cost."""

    def __init__(self) -> None:
        self._draws = -math.inf  # The most that a call has drawn; none has run yet.

    def run(self, function: Callable[[], T], key: Callable[[], Tensor], device: torch.device) -> T:
        generators = torch.cuda if device.type == "cuda" else torch
        before = None
        if self._draws == 0:
            before = generators.get_rng_state()
            result = function()
            # A branch that was not taken before may draw after all: then run again, keyed.
            if before.numpy().tobytes() == generators.get_rng_state().numpy().tobytes():
                return result
        with KeyedDraws(key) as mode:
            result = function()
        if before is not None and mode.count:
            generators.set_rng_state(before)
        self._draws = max(self._draws, mode.count)
        return result
