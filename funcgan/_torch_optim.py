"""A live `torch.optim` optimiser as two pure functions: its own `step` runs on a twin that holds copies."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgan import _checks, tree
from funcgan._modules.torch_patches import Shared, replaced
from funcgan.errors import InputError

Group = dict[str, Any]
Slots = dict[str, Any]  # What the optimiser keeps for one parameter.


def root(square: Tensor) -> Tensor:
    """A square root whose derivative at zero is zero, not infinite."""
    if not torch.is_grad_enabled():
        return square.sqrt()
    zero = square == 0
    return square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def settings_of(group: Group) -> dict[str, float]:
    """The settings that a scheduler or `Game.set` may change, under the names of funcgan's optimisers."""
    values = {name: group.get(name) for name in ("lr", "momentum", "alpha", "weight_decay")}
    values |= {f"beta{index}": beta for index, beta in enumerate(group.get("betas", ()), 1)}
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float | Tensor)}


def with_settings(group: Group, values: Mapping[str, Any]) -> Group:
    betas = tuple(values.get(f"beta{index}", beta) for index, beta in enumerate(group.get("betas", ()), 1))
    plain = {name: value for name, value in values.items() if name in group}
    return group | plain | ({"betas": betas} if betas else {})


def lazily(values: dict[str, Tensor], state: Mapping[str, Any]) -> dict[str, Tensor]:
    """`values` under the correction of `optim.lazy`, if `state` has one."""
    if "lazy_ratio" not in state:
        return values
    ratio = state["lazy_ratio"]
    decays = {name: values[name] ** ratio for name in _checks.DECAYS if name in values}
    return values | decays | {"lr": values["lr"] * ratio}


def _as_if_compiling() -> contextlib.AbstractContextManager[None]:
    """While torch is compiling, its optimisers read no tensor's value. A profiler's mark does not trace."""

    def unless_held(original: Callable[..., Any], result: Any, *args: Any, **kwargs: Any) -> Any:
        return result if _compiling.held_here() else original(*args, **kwargs)

    class Mark(torch.autograd.profiler.record_function):
        def __enter__(self) -> Any:
            return unless_held(super().__enter__, self)

        def __exit__(self, *error: Any) -> None:
            unless_held(super().__exit__, None, *error)

    return replaced(
        (torch.compiler, "is_compiling", functools.partial(unless_held, torch.compiler.is_compiling, True)),
        (torch.autograd.profiler, "record_function", Mark),
    )


_compiling = Shared(_as_if_compiling)


class _TensorSettings(TorchFunctionMode):
    """Lets tensors stand where an optimiser expects numbers, without their values being read."""

    def __init__(self, settings: Sequence[Tensor]) -> None:
        super().__init__()
        self._settings = {id(setting) for setting in settings}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.strip("_"), dict(kwargs or {})
        if name in ("ne", "gt", "eq") and id(args[0]) in self._settings and is_zero(args[1]):
            return name != "eq"  # A term that began at zero is no tensor, so this one is in use.
        factor = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.get(name, "")
        if isinstance(kwargs.get(factor), Tensor):
            args = (args[0], args[1] * kwargs.pop(factor), *args[2:])
        return root(*args) if function is Tensor.sqrt else function(*args, **kwargs)


def is_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0


class _Noting(dict[str, Any]):
    """Slots that remember what each of them held first."""

    def __init__(self) -> None:
        self.first: Slots = {}

    def __setitem__(self, name: str, value: Any) -> None:
        self.first.setdefault(name, value.clone() if isinstance(value, Tensor) else value)
        super().__setitem__(name, value)


class Adapter:
    """`init` and `write_back` take the user's own parameters, by which the optimiser knows its state."""

    def __init__(self, source: torch.optim.Optimizer) -> None:
        self.source, self._name = source, type(source).__name__
        self._numbers: dict[str, type] = {}  # The slots that are Python numbers.
        self._dtypes: dict[str, torch.dtype] = {}  # Of the scalar slots, which a state widens.
        self._starts_itself = False  # Whether its first step is unlike one from fixed first slots.
        for group in source.param_groups:
            self._first_slots(group, group["params"][:1])

    def init(self, params: Any) -> dict[str, Any]:
        paths = {id(param): path for path, param in tree.named_leaves(params).items()}
        device, groups = tree.leaves(params)[0].device, []
        for group in self.source.param_groups:
            own = [param for param in group["params"] if id(param) in paths]
            slots, started = {}, {}
            for param, first in zip(own, self._first_slots(group, own), strict=True):
                kept = self.source.state.get(param, {})
                values = {name: first[name] if kept.get(name) is None else kept[name] for name in first}
                slots[paths[id(param)]] = {name: self._stored(name, x, device) for name, x in values.items()}
                started[paths[id(param)]] = torch.tensor(bool(kept), device=device)
            hyper = {
                name: torch.tensor(value, dtype=torch.float64, device=device)
                for name, value in settings_of(group).items()
                if value or name not in ("momentum", "weight_decay")
            }
            groups.append({"hyper": hyper, "slots": slots, "started": started})
        return {"groups": groups}

    def update(self, gradients: Any, state: dict[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        weights, known = tree.named_leaves(params), tree.named_leaves(gradients)
        moved, slots = self._step(weights, known, state, fresh=False)
        if self._starts_itself:  # Both are computed, so that the first step needs no graph of its own.
            started = {path: flag for group in state["groups"] for path, flag in group["started"].items()}
            first_moved, first_slots = self._step(weights, known, state, fresh=True)
            for path in moved:
                moved[path], slots[path] = tree.map(
                    functools.partial(torch.where, started[path]),
                    (moved[path], slots[path]),
                    (first_moved[path], first_slots[path]),
                )
        groups = [
            group
            | {
                "slots": {path: slots.get(path, old) for path, old in group["slots"].items()},
                "started": {path: old | (path in moved) for path, old in group["started"].items()},
            }
            for group in state["groups"]
        ]
        updates = iter(moved[path] - weight if path in moved else None for path, weight in weights.items())
        return tree.map(lambda _: next(updates), params), state | {"groups": groups}

    def write_back(self, state: dict[str, Any], params: Any) -> None:
        own = tree.named_leaves(params)
        for group, kept in zip(self.source.param_groups, state["groups"], strict=True):
            group.update(with_settings(group, {name: float(x) for name, x in kept["hyper"].items()}))
            for path, slots in kept["slots"].items():
                self.source.state.pop(own[path], None)
                if kept["started"][path]:
                    self.source.state[own[path]] = {
                        name: value.to(self._dtypes[name]) if name in self._dtypes else value
                        for name, value in self._given(slots).items()
                    }
            for slots in filter(None, map(self.source.state.get, group["params"])):
                if "step" in self._dtypes and not (group.get("fused") or group.get("capturable")):
                    slots["step"] = slots["step"].cpu()  # Where torch keeps it.

    def _step(
        self, weights: dict[str, Tensor], gradients: dict[str, Tensor], state: dict[str, Any], *, fresh: bool
    ) -> tuple[dict[str, Tensor], dict[str, Slots]]:
        """The new weights and slots, of the parameters that have a gradient."""
        moved, groups, slots, settings = {}, [], defaultdict[Tensor, Slots](dict), list[Tensor]()
        for group, kept in zip(self.source.param_groups, state["groups"], strict=True):
            paths = [path for path in kept["slots"] if path in gradients]
            for path in paths:
                moved[path] = weights[path].clone()
                moved[path].grad = gradients[path].clone()
                slots[moved[path]] = {} if fresh else self._given(kept["slots"][path])
            values = lazily(kept["hyper"], kept)
            settings += values.values()
            groups.append(with_settings(group, values) | {"params": [moved[path] for path in paths]})
        # Adam traces without `capturable`, with which a rate of 0 would give NaN.
        twin = self._twin(groups, slots, capturable=not isinstance(self.source, torch.optim.Adam))
        with _compiling(), _TensorSettings(settings):
            twin.step()
        if torch.is_grad_enabled() and any(
            x.requires_grad and not twin.defaults["differentiable"] for x in gradients.values()
        ):
            raise InputError(f"{self._name}'s step cannot be differentiated. Use one of funcgan.optim here.")
        names = {path: list(own) for kept in state["groups"] for path, own in kept["slots"].items()}
        return moved, {
            path: {name: self._stored(name, slots[param][name], param.device) for name in names[path]}
            for path, param in moved.items()
        }

    def _twin(self, groups: list[Group], slots: dict[Tensor, Any], *, capturable: bool) -> Any:
        differentiable = torch.is_grad_enabled() and "differentiable" in self.source.param_groups[0]
        flags = {"foreach": False, "fused": False, "capturable": capturable, "differentiable": differentiable}
        twin: Any = object.__new__(type(self.source))
        # A scheduler leaves a `step` on the instance, which is bound to the user's own.
        vars(twin).update({name: value for name, value in vars(self.source).items() if name != "step"})
        twin.defaults, twin.state = self.source.defaults | {"differentiable": differentiable}, slots
        twin.param_groups = [group | {k: v for k, v in flags.items() if k in group} for group in groups]
        return twin

    def _first_slots(self, group: Group, params: list[Tensor]) -> list[Slots]:
        """What the optimiser starts each parameter's slots with. It makes them only in its first step."""
        noted = [_Noting() for _ in params]
        self._probe(group, params, 0.5, noted)
        firsts = [
            {k: x if own.first.get(k) is None else own.first[k] for k, x in own.items()} for own in noted
        ]
        for param, slots in zip(params, firsts, strict=True):
            for name, value in slots.items():
                if isinstance(value, int | float):
                    self._numbers[name] = type(value)
                elif not isinstance(value, Tensor):
                    raise self._unfit(f"keeps a {type(value).__name__} in its state, as {name!r}")
                elif value.is_floating_point() and not value.ndim and (param.ndim or name == "step"):
                    self._dtypes[name] = value.dtype
        alone = self._probe(group, params, 0.25, [{} for _ in params])
        helped = self._probe(group, params, 0.25, tree.map(torch.clone, firsts))
        self._starts_itself |= not all(map(torch.equal, alone, helped))
        return firsts

    def _probe(
        self, group: Group, params: list[Tensor], value: float, slots: Sequence[Slots]
    ) -> list[Tensor]:
        """All that a step from `slots` leaves, if every weight and gradient is `value`."""
        probes = [torch.full_like(param, value) for param in params]
        for probe in probes:
            probe.grad = probe.clone()
        with torch.no_grad():
            state = defaultdict(dict, zip(probes, slots, strict=True))
            twin = self._twin([group | {"params": probes}], state, capturable=False)
            before = [dict(vars(twin)), dict(twin.param_groups[0])]
            try:
                twin.step()
            except (TypeError, RuntimeError) as error:
                raise self._unfit(f"cannot step on dense gradients alone ({error})") from error
        now = [vars(twin), twin.param_groups[0]]
        changed = [k for a, b in zip(before, now, strict=True) for k in b if a.get(k) is not b[k]]
        if changed := changed + [key for key in state if not isinstance(key, Tensor)]:
            raise self._unfit(f"keeps {changed[0]!r} outside the state of its parameters")
        for own, probe in zip(slots, probes, strict=True):
            own.update(state[probe])  # It may have put another dict in this one's place.
        kept = (x for own in slots for x in own.values() if isinstance(x, Tensor | int | float))
        return [*probes, *map(torch.as_tensor, kept)]

    def _unfit(self, reason: str) -> InputError:
        return InputError(
            f"{self._name} {reason}, so a State cannot hold it. Use another optimiser, or write this one as "
            "a funcgan.optim.Optimizer."
        )

    def _stored(self, name: str, value: Any, device: torch.device) -> Tensor:
        """Scalars are kept in float64, in which torch works with them once it has read them."""
        wide = name in self._dtypes or name in self._numbers
        return torch.as_tensor(value, dtype=torch.float64 if wide else None, device=device)

    def _given(self, slots: dict[str, Tensor]) -> Slots:
        return {
            name: self._numbers[name](value) if name in self._numbers else value.clone()
            for name, value in slots.items()
        }
