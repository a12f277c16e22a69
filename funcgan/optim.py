"""Pure, differentiable optimisers that equal `torch.optim`'s.

    state = optimizer.init(params)
    updates, state = optimizer.update(gradients, state, params)
    params = apply_updates(params, updates)

A gradient of `None` leaves its parameter, moments and step count alone, as `torch.optim` does.
Rates, betas, momentum and weight decay are numbers, tensors or schedules. Numbers and tensors are
copied to `state["hyper"]`, so they can change without a recompile.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcgan import _checks, tree
from funcgan.errors import InputError
from funcgan.schedules import Hyper

__all__ = [
    "Optimizer",
    "adam",
    "adamw",
    "apply_updates",
    "clip_by_norm",
    "clip_by_value",
    "lazy",
    "rmsprop",
    "sgd",
]

T = TypeVar("T")
_Slots = dict[str, Tensor]
_DECAYS = ("beta1", "beta2", "alpha", "momentum")


class Optimizer(NamedTuple):
    """`init(params) -> state` and `update(gradients, state, params) -> (updates, state)`, on pytrees."""

    init: Callable[[Any], Any]
    update: Callable[[Any, Any, Any], tuple[Any, Any]]


def apply_updates(params: T, updates: Any) -> T:
    """`params + updates`, where an update of `None` changes nothing."""
    return tree.map(lambda param, update: param if update is None else param + update, params, updates)


def _root(square: Tensor) -> Tensor:
    """A square root whose derivative at zero is zero, not infinite."""
    if not torch.is_grad_enabled():
        return square.sqrt()
    zero = square == 0
    return square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def _is_zero(value: Hyper) -> bool:
    return isinstance(value, int | float) and value == 0


def _check_setting(label: str, name: str, value: Hyper) -> None:
    _checks.within(label, value, high=1 if name in _DECAYS else float("inf"))


def _elementwise(
    hyper: dict[str, Hyper],
    slots: tuple[str, ...],
    rule: Callable[[Tensor, Tensor, _Slots, Any], tuple[Tensor, _Slots]],
    derive: Callable[[Any, Tensor], _Slots] = lambda h, counts: {},
) -> Optimizer:
    """An optimiser from `rule(gradient, param, slots, h) -> (update, slots)`.

    `h` holds the hyper-parameters and what `derive(h, counts)` makes of them for each parameter.
    Both are worked out in float64, as Python's floats are in `torch.optim`.
    """
    for name, value in hyper.items():
        _check_setting(name, name, value)

    def init(params: Any) -> dict[str, Any]:
        leaves = tree.leaves(params)
        if not leaves:
            raise InputError("The optimiser was given no parameters.")
        device = leaves[0].device
        return {
            "count": torch.zeros((), dtype=torch.int64, device=device),
            "counts": torch.zeros(len(leaves), dtype=torch.int64, device=device),
            "hyper": {
                name: torch.as_tensor(value, dtype=torch.float64, device=device).clone()
                for name, value in hyper.items()
                if not callable(value)
            },
            **{slot: tree.map(torch.zeros_like, params) for slot in slots},
        }

    def update(gradients: Any, state: dict[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        rows: list[tuple[Any, ...]] = []
        tree.map(lambda *row: rows.append(row), params, gradients, *(state[slot] for slot in slots))
        counts = state["counts"] + 1
        if any(row[1] is None for row in rows):
            counts = torch.stack(
                [(state["counts"] if row[1] is None else counts)[i] for i, row in enumerate(rows)]
            )
        values = state["hyper"] | {
            name: torch.as_tensor(value(state["count"]), dtype=torch.float64, device=counts.device)
            for name, value in hyper.items()
            if callable(value)
        }
        if "lazy_ratio" in state:
            ratio = state["lazy_ratio"]
            values |= {name: values[name] ** ratio for name in _DECAYS if name in values}
            values["lr"] = values["lr"] * ratio
        derived = derive(SimpleNamespace(**values), counts.clamp_min(1).double())
        by_dtype = {
            dtype: {name: value.to(dtype) for name, value in (values | derived).items()}
            for dtype in dict.fromkeys(row[0].dtype for row in rows)
        }
        results: list[dict[str, Any]] = []
        for index, (param, gradient, *held) in enumerate(rows):
            change, moments = None, dict(zip(slots, held, strict=True))
            if gradient is not None:
                h = {name: v[index] if v.ndim else v for name, v in by_dtype[param.dtype].items()}
                change, moments = rule(gradient, param, moments, SimpleNamespace(**h))
            results.append({"update": change, **moments})

        def column(name: str) -> Any:
            items = iter(results)
            return tree.map(lambda _: next(items)[name], params)

        advanced = {"count": state["count"] + 1, "counts": counts}
        return column("update"), state | advanced | {slot: column(slot) for slot in slots}

    return Optimizer(init, update)


def _optional(**values: Hyper) -> dict[str, Hyper]:
    """A plain 0 leaves the term out of the computation."""
    return {name: value for name, value in values.items() if not _is_zero(value)}


def _decayed(gradient: Tensor, param: Tensor, h: Any) -> Tensor:
    return gradient + h.weight_decay * param if hasattr(h, "weight_decay") else gradient


def sgd(lr: Hyper, *, momentum: Hyper = 0.0, nesterov: bool = False, weight_decay: Hyper = 0.0) -> Optimizer:
    """As `torch.optim.SGD`."""
    if nesterov and _is_zero(momentum):
        raise InputError("nesterov=True needs a momentum above 0.")

    def rule(gradient: Tensor, param: Tensor, held: _Slots, h: Any) -> tuple[Tensor, _Slots]:
        direction = _decayed(gradient, param, h)
        if held:
            held = {"velocity": h.momentum * held["velocity"] + direction}
            direction = direction + h.momentum * held["velocity"] if nesterov else held["velocity"]
        return -h.lr * direction, held

    slots = () if _is_zero(momentum) else ("velocity",)
    return _elementwise({"lr": lr, **_optional(momentum=momentum, weight_decay=weight_decay)}, slots, rule)


def rmsprop(
    lr: Hyper, *, alpha: Hyper = 0.99, eps: float = 1e-8, momentum: Hyper = 0.0, weight_decay: Hyper = 0.0
) -> Optimizer:
    """As `torch.optim.RMSprop`, not centred."""
    _checks.within("eps", eps)

    def rule(gradient: Tensor, param: Tensor, held: _Slots, h: Any) -> tuple[Tensor, _Slots]:
        gradient = _decayed(gradient, param, h)
        new = {"square": h.alpha * held["square"] + h.gain * gradient * gradient}
        direction = gradient / (_root(new["square"]) + eps)
        if "velocity" in held:
            direction = new["velocity"] = h.momentum * held["velocity"] + direction
        return -h.lr * direction, new

    hyper = {"lr": lr, "alpha": alpha, **_optional(momentum=momentum, weight_decay=weight_decay)}
    slots = ("square",) if _is_zero(momentum) else ("square", "velocity")
    return _elementwise(hyper, slots, rule, lambda h, counts: {"gain": 1 - h.alpha})


def _adam(
    lr: Hyper, betas: tuple[Hyper, Hyper], eps: float, weight_decay: Hyper, decoupled: bool
) -> Optimizer:
    _checks.within("eps", eps)
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise InputError(f"betas must be a pair, such as (0.5, 0.999), not {betas!r}.")

    def derive(h: Any, counts: Tensor) -> _Slots:
        return {
            "gain1": 1 - h.beta1,
            "gain2": 1 - h.beta2,
            "step_size": -h.lr / (1 - h.beta1**counts),
            "correction": (1 - h.beta2**counts).rsqrt(),
        }

    def rule(gradient: Tensor, param: Tensor, held: _Slots, h: Any) -> tuple[Tensor, _Slots]:
        gradient = gradient if decoupled else _decayed(gradient, param, h)
        mean = h.beta1 * held["mean"] + h.gain1 * gradient
        square = h.beta2 * held["square"] + h.gain2 * gradient * gradient
        change = h.step_size * mean / (_root(square) * h.correction + eps)
        if decoupled and hasattr(h, "weight_decay"):
            change = change - h.lr * h.weight_decay * param
        return change, {"mean": mean, "square": square}

    hyper = {"lr": lr, "beta1": betas[0], "beta2": betas[1], **_optional(weight_decay=weight_decay)}
    return _elementwise(hyper, ("mean", "square"), rule, derive)


def adam(
    lr: Hyper, betas: tuple[Hyper, Hyper] = (0.9, 0.999), *, eps: float = 1e-8, weight_decay: Hyper = 0.0
) -> Optimizer:
    """As `torch.optim.Adam`."""
    return _adam(lr, betas, eps, weight_decay, decoupled=False)


def adamw(
    lr: Hyper, betas: tuple[Hyper, Hyper] = (0.9, 0.999), *, eps: float = 1e-8, weight_decay: Hyper = 0.01
) -> Optimizer:
    """As `torch.optim.AdamW`."""
    return _adam(lr, betas, eps, weight_decay, decoupled=True)


def clip_by_norm(optimizer: Optimizer, max_norm: float) -> Optimizer:
    """`optimizer`, after `torch.nn.utils.clip_grad_norm_` on all its gradients together."""
    _checks.within("max_norm", max_norm)

    def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        factor = (max_norm / (tree.global_norm(gradients) + 1e-6)).clamp(max=1)
        return optimizer.update(tree.map(lambda gradient: gradient * factor, gradients), state, params)

    return Optimizer(optimizer.init, update)


def clip_by_value(optimizer: Optimizer, limit: float) -> Optimizer:
    """`optimizer`, after `torch.nn.utils.clip_grad_value_`."""
    _checks.within("limit", limit)

    def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        return optimizer.update(tree.map(lambda g: g.clamp(-limit, limit), gradients), state, params)

    return Optimizer(optimizer.init, update)


def lazy(optimizer: Optimizer, *intervals: int) -> Optimizer:
    """`optimizer`, corrected for regularisers that take an extra update every `intervals` steps.

    With one interval k and c = k / (k + 1), the rate becomes `lr * c` and each beta `beta ** c`.
    """
    for interval in intervals:
        _checks.whole("An interval", interval)
    ratio = 1 / (1 + sum(1 / interval for interval in intervals))

    def init(params: Any) -> Any:
        state = optimizer.init(params)
        if not isinstance(state, dict) or "hyper" not in state:
            raise InputError(
                "Lazy regularisation can correct only funcgan.optim's optimisers. Use one of them."
            )
        return state | {"lazy_ratio": state["count"].new_full((), ratio, dtype=torch.float64)}

    return Optimizer(init, optimizer.update) if intervals else optimizer
