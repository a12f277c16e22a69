"""Pure, differentiable optimisers that equal `torch.optim`'s.

    state = optimizer.init(params)
    updates, state = optimizer.update(gradients, state, params)
    params = apply_updates(params, updates)

A gradient of `None` leaves its parameter, moments and step count alone, as `torch.optim` does.
Rates, betas, momentum and weight decay are numbers, tensors or schedules. Numbers and tensors are
copied to `state["hyper"]`, so they can change without a recompile.

Wherever an optimiser is taken, a live one of `torch.optim` will do.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcgan import _checks, _patterns, tree
from funcgan._torch_optim import Adapter, is_zero, lazily, root
from funcgan.errors import InputError
from funcgan.schedules import Hyper

__all__ = [
    "Optimizer",
    "adam",
    "adamw",
    "apply_updates",
    "clip_by_norm",
    "clip_by_value",
    "clip_weights",
    "groups",
    "lazy",
    "rmsprop",
    "sgd",
]

T = TypeVar("T")
_Slots = dict[str, Tensor]


class Optimizer(NamedTuple):
    """Two pure functions of pytrees.

    Args:
        init: `init(params)` gives the first state.
        update: `update(gradients, state, params)` gives the updates to add, and the next state.
    """

    init: Callable[[Any], Any]
    update: Callable[[Any, Any, Any], tuple[Any, Any]]


AnyOptimizer = Optimizer | torch.optim.Optimizer


class Live(Optimizer):
    """One that rests on an optimiser of `torch.optim`. Its `init` takes the user's own parameters."""

    adapter: Adapter


def as_pure(optimizer: AnyOptimizer) -> Optimizer:
    if isinstance(optimizer, torch.optim.Optimizer):
        adapter = Adapter(optimizer)
        live = Live(adapter.init, adapter.update)
        live.adapter = adapter
        return live
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"Expected an optimiser, got {optimizer!r:.60}. Use funcgan.optim.adam(lr), "
            "torch.optim.Adam(net.parameters(), lr) or the like."
        )
    return optimizer


def _around(optimizer: Optimizer, **functions: Callable[..., Any]) -> Optimizer:
    """`optimizer` with another `init` or `update`. A live one stays live."""
    wrapped = optimizer._replace(**functions)
    if isinstance(optimizer, Live):
        vars(wrapped).update(vars(optimizer))
    return wrapped


def parts_of(state: Any) -> dict[str, dict[str, Any]]:
    """The dicts in an optimiser's state that hold "hyper", by a prefix that numbers their group."""
    if not isinstance(state, dict):
        return {}
    if "hyper" in state:
        return {"": state}
    return {
        f"{index}_{prefix}": part
        for index, group in enumerate(state.get("groups", ()))
        for prefix, part in parts_of(group).items()
    }


def apply_updates(params: T, updates: Any) -> T:
    """`params + updates`.

    Args:
        params: A pytree of parameters.
        updates: One like it. An update of `None` changes nothing.
    """
    return tree.map(lambda param, update: param if update is None else param + update, params, updates)


def _nothing(h: SimpleNamespace, counts: Tensor) -> _Slots:
    return {}


@dataclass(frozen=True)
class _Elementwise:
    """An optimiser from `rule(gradient, param, slots, h) -> (update, slots)`.

    `h` holds the hyper-parameters and what `derive(h, counts)` makes of them for each parameter.
    Both are worked out in float64, as Python's floats are in `torch.optim`.
    """

    hyper: dict[str, Hyper]
    slots: tuple[str, ...]
    rule: Callable[[Tensor, Tensor, _Slots, SimpleNamespace], tuple[Tensor, _Slots]]
    derive: Callable[[SimpleNamespace, Tensor], _Slots] = _nothing

    def optimizer(self) -> Optimizer:
        for name, value in self.hyper.items():
            _checks.setting(name, name, value)
        return Optimizer(self.init, self.update)

    def init(self, params: Any) -> dict[str, Any]:
        leaves = tree.leaves(params)
        if not leaves:
            raise InputError("The optimiser was given no parameters.")
        device = leaves[0].device
        return {
            "count": torch.zeros((), dtype=torch.int64, device=device),
            "counts": torch.zeros(len(leaves), dtype=torch.int64, device=device),
            "hyper": {
                name: torch.as_tensor(value, dtype=torch.float64, device=device).clone()
                for name, value in self.hyper.items()
                if not callable(value)
            },
            **{slot: tree.map(torch.zeros_like, params) for slot in self.slots},
        }

    def update(self, gradients: Any, state: dict[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        rows: list[tuple[Any, ...]] = []
        tree.map(lambda *row: rows.append(row), params, gradients, *(state[slot] for slot in self.slots))
        counts = state["counts"] + 1
        if any(row[1] is None for row in rows):
            counts = torch.stack(
                [(state["counts"] if row[1] is None else counts)[i] for i, row in enumerate(rows)]
            )
        values = state["hyper"] | {
            name: torch.as_tensor(value(state["count"]), dtype=torch.float64, device=counts.device)
            for name, value in self.hyper.items()
            if callable(value)
        }
        values = lazily(values, state)
        derived = self.derive(SimpleNamespace(**values), counts.clamp_min(1).double())
        by_dtype = {
            dtype: {name: value.to(dtype) for name, value in (values | derived).items()}
            for dtype in dict.fromkeys(row[0].dtype for row in rows)
        }
        results: list[dict[str, Any]] = []
        for index, (param, gradient, *moments_before) in enumerate(rows):
            change, moments = None, dict(zip(self.slots, moments_before, strict=True))
            if gradient is not None:
                h = {name: v[index] if v.ndim else v for name, v in by_dtype[param.dtype].items()}
                change, moments = self.rule(gradient, param, moments, SimpleNamespace(**h))
            results.append({"update": change, **moments})

        def column(name: str) -> Any:
            items = iter(results)
            return tree.map(lambda _: next(items)[name], params)

        advanced = {"count": state["count"] + 1, "counts": counts}
        return column("update"), state | advanced | {slot: column(slot) for slot in self.slots}


def _optional(**values: Hyper) -> dict[str, Hyper]:
    """A plain 0 leaves the term out of the computation."""
    return {name: value for name, value in values.items() if not is_zero(value)}


def _decayed(gradient: Tensor, param: Tensor, h: SimpleNamespace) -> Tensor:
    return gradient + h.weight_decay * param if hasattr(h, "weight_decay") else gradient


def _sgd(
    nesterov: bool, gradient: Tensor, param: Tensor, old: _Slots, h: SimpleNamespace
) -> tuple[Tensor, _Slots]:
    direction = _decayed(gradient, param, h)
    if not old:
        return -h.lr * direction, {}
    velocity = h.momentum * old["velocity"] + direction
    return -h.lr * (direction + h.momentum * velocity if nesterov else velocity), {"velocity": velocity}


def sgd(lr: Hyper, *, momentum: Hyper = 0.0, nesterov: bool = False, weight_decay: Hyper = 0.0) -> Optimizer:
    """As `torch.optim.SGD`.

    Args:
        lr: The learning rate.
        momentum: The share of the velocity that is kept at each update.
        nesterov: Whether to use Nesterov's momentum.
        weight_decay: The multiple of each parameter that is added to its gradient.
    """
    if nesterov and is_zero(momentum):
        raise InputError("nesterov=True needs a momentum above 0.")
    hyper = {"lr": lr, **_optional(momentum=momentum, weight_decay=weight_decay)}
    return _Elementwise(
        hyper, () if is_zero(momentum) else ("velocity",), partial(_sgd, nesterov)
    ).optimizer()


def _rmsprop_gain(h: SimpleNamespace, counts: Tensor) -> _Slots:
    return {"gain": 1 - h.alpha}


def _rmsprop(
    eps: float, gradient: Tensor, param: Tensor, old: _Slots, h: SimpleNamespace
) -> tuple[Tensor, _Slots]:
    gradient = _decayed(gradient, param, h)
    new = {"square": h.alpha * old["square"] + h.gain * gradient * gradient}
    direction = gradient / (root(new["square"]) + eps)
    if "velocity" in old:
        direction = new["velocity"] = h.momentum * old["velocity"] + direction
    return -h.lr * direction, new


def rmsprop(
    lr: Hyper, *, alpha: Hyper = 0.99, eps: float = 1e-8, momentum: Hyper = 0.0, weight_decay: Hyper = 0.0
) -> Optimizer:
    """As `torch.optim.RMSprop`, not centred.

    Args:
        lr: The learning rate.
        alpha: The share of the mean squared gradient that is kept at each update.
        eps: Added to that mean's root.
        momentum: The share of the velocity that is kept at each update.
        weight_decay: The multiple of each parameter that is added to its gradient.
    """
    _checks.within("eps", eps)
    hyper = {"lr": lr, "alpha": alpha, **_optional(momentum=momentum, weight_decay=weight_decay)}
    slots = ("square",) if is_zero(momentum) else ("square", "velocity")
    return _Elementwise(hyper, slots, partial(_rmsprop, eps), _rmsprop_gain).optimizer()


def _adam_corrections(h: SimpleNamespace, counts: Tensor) -> _Slots:
    return {
        "gain1": 1 - h.beta1,
        "gain2": 1 - h.beta2,
        "step_size": -h.lr / (1 - h.beta1**counts),
        "correction": (1 - h.beta2**counts).rsqrt(),
    }


def _adam(
    eps: float, decoupled: bool, gradient: Tensor, param: Tensor, old: _Slots, h: SimpleNamespace
) -> tuple[Tensor, _Slots]:
    gradient = gradient if decoupled else _decayed(gradient, param, h)
    mean = h.beta1 * old["mean"] + h.gain1 * gradient
    square = h.beta2 * old["square"] + h.gain2 * gradient * gradient
    change = h.step_size * mean / (root(square) * h.correction + eps)
    if decoupled and hasattr(h, "weight_decay"):
        change = change - h.lr * h.weight_decay * param
    return change, {"mean": mean, "square": square}


def _adam_family(
    lr: Hyper, betas: tuple[Hyper, Hyper], eps: float, weight_decay: Hyper, decoupled: bool
) -> Optimizer:
    _checks.within("eps", eps)
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise InputError(f"betas must be a pair, such as (0.5, 0.999), not {betas!r}.")
    hyper = {"lr": lr, "beta1": betas[0], "beta2": betas[1], **_optional(weight_decay=weight_decay)}
    return _Elementwise(
        hyper, ("mean", "square"), partial(_adam, eps, decoupled), _adam_corrections
    ).optimizer()


def adam(
    lr: Hyper, betas: tuple[Hyper, Hyper] = (0.9, 0.999), *, eps: float = 1e-8, weight_decay: Hyper = 0.0
) -> Optimizer:
    """As `torch.optim.Adam`.

    Args:
        lr: The learning rate.
        betas: The shares of the mean gradient, and of its mean square, that are kept at each update.
        eps: Added to the root of the mean square.
        weight_decay: The multiple of each parameter that is added to its gradient.
    """
    return _adam_family(lr, betas, eps, weight_decay, decoupled=False)


def adamw(
    lr: Hyper, betas: tuple[Hyper, Hyper] = (0.9, 0.999), *, eps: float = 1e-8, weight_decay: Hyper = 0.01
) -> Optimizer:
    """As `torch.optim.AdamW`.

    Args:
        lr: The learning rate.
        betas: The shares of the mean gradient, and of its mean square, that are kept at each update.
        eps: Added to the root of the mean square.
        weight_decay: Each update shrinks a parameter by `lr` times this share.
    """
    return _adam_family(lr, betas, eps, weight_decay, decoupled=True)


def _norm_clipped(
    optimizer: Optimizer, max_norm: float, gradients: Any, state: T, params: Any
) -> tuple[Any, T]:
    factor = (max_norm / (tree.global_norm(gradients) + 1e-6)).clamp(max=1)
    return optimizer.update(tree.map(lambda gradient: gradient * factor, gradients), state, params)


def clip_by_norm(optimizer: AnyOptimizer, max_norm: float) -> Optimizer:
    """`optimizer`, after `torch.nn.utils.clip_grad_norm_` on all its gradients together.

    Args:
        optimizer: What takes the clipped gradients.
        max_norm: The largest Euclidean norm that they may have.
    """
    _checks.within("max_norm", max_norm)
    optimizer = as_pure(optimizer)
    return _around(optimizer, update=partial(_norm_clipped, optimizer, max_norm))


def _value_clipped(
    optimizer: Optimizer, limit: float, gradients: Any, state: T, params: Any
) -> tuple[Any, T]:
    return optimizer.update(
        tree.map(lambda gradient: gradient.clamp(-limit, limit), gradients), state, params
    )


def clip_by_value(optimizer: AnyOptimizer, limit: float) -> Optimizer:
    """`optimizer`, after `torch.nn.utils.clip_grad_value_`.

    Args:
        optimizer: What takes the clipped gradients.
        limit: The largest magnitude that an element may have.
    """
    _checks.within("limit", limit)
    optimizer = as_pure(optimizer)
    return _around(optimizer, update=partial(_value_clipped, optimizer, limit))


def _weights_clipped(
    optimizer: Optimizer, limit: float, gradients: Any, state: T, params: Any
) -> tuple[Any, T]:
    def clipped(param: Tensor, update: Tensor | None) -> Tensor | None:
        return None if update is None else (param + update).clamp(-limit, limit) - param

    updates, state = optimizer.update(gradients, state, params)
    return tree.map(clipped, params, updates), state


def clip_weights(optimizer: AnyOptimizer, limit: float) -> Optimizer:
    """`optimizer`, followed by a clamp of each parameter that it moved, as in the original WGAN.

    Args:
        optimizer: What makes the updates.
        limit: The largest magnitude that a weight may have, up to rounding.
    """
    _checks.within("limit", limit)
    optimizer = as_pure(optimizer)
    return _around(optimizer, update=partial(_weights_clipped, optimizer, limit))


@dataclass(frozen=True)
class _Groups:
    optimizers: tuple[Optimizer, ...]  # The default, then one for each pattern.
    patterns: tuple[str, ...]

    def init(self, params: Any) -> dict[str, Any]:
        shares = zip(self.optimizers, self._shares(params), strict=True)
        return {"groups": [optimizer.init(own) if own else {} for optimizer, own in shares]}

    def update(self, gradients: Any, state: dict[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        known, updates, states = tree.named_leaves(gradients), dict[str, Any](), []
        for optimizer, own, kept in zip(self.optimizers, self._shares(params), state["groups"], strict=True):
            if own:
                changes, kept = optimizer.update({path: known.get(path) for path in own}, kept, own)
                updates |= changes
            states.append(kept)
        ordered = map(updates.get, tree.named_leaves(params))
        return tree.map(lambda _: next(ordered), params), {"groups": states}

    def _shares(self, params: Any) -> list[dict[str, Tensor]]:
        rest, shares = tree.named_leaves(params), []
        paths = {path.replace("/", "."): path for path in rest}
        for pattern in self.patterns:
            chosen = [paths[name] for name in _patterns.matching(pattern, paths)]
            shares.append({path: rest.pop(path) for path in chosen if path in rest})
        return [rest, *shares]


def groups(default: Optimizer, others: Mapping[str, Optimizer]) -> Optimizer:
    """Other optimisers for some of the parameters. They are numbered from 1, and the default is group 0.

    Args:
        default: For the parameters that no pattern matches.
        others: Optimisers by pattern, such as `"generator.mapping"` or `"*.bias"`. The first match counts.
    """
    optimizers = tuple(map(as_pure, (default, *others.values())))
    if any(isinstance(optimizer, Live) for optimizer in optimizers):
        raise InputError("groups takes funcgan's optimisers. Give one of torch.optim its own param_groups.")
    grouped = _Groups(optimizers, tuple(others))
    return Optimizer(grouped.init, grouped.update)


def _lazy_init(optimizer: Optimizer, ratio: float, params: Any) -> dict[str, Any]:
    state = optimizer.init(params)
    if not parts_of(state):
        raise InputError(
            "Lazy regularisation can correct only the optimisers of funcgan.optim or torch.optim."
        )
    for part in parts_of(state).values():
        part["lazy_ratio"] = tree.leaves(params)[0].new_full((), ratio, dtype=torch.float64)
    return state


def lazy(optimizer: AnyOptimizer, *intervals: int) -> Optimizer:
    """`optimizer`, corrected for regularisers that take an extra update now and then.

    With one interval k and c = k / (k + 1), the rate becomes `lr * c` and each beta `beta ** c`.

    Args:
        optimizer: The one to correct.
        intervals: For each regulariser, the steps from one of its updates to the next.
    """
    for interval in intervals:
        _checks.whole("An interval", interval)
    ratio = 1 / (1 + sum(1 / interval for interval in intervals))
    optimizer = as_pure(optimizer)
    return _around(optimizer, init=partial(_lazy_init, optimizer, ratio)) if intervals else optimizer
