"""A live `torch.optim` optimiser as two pure functions: its own `step` runs on a twin that holds copies."""

import contextlib
import copy
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgan import _checks, _trees, tree
from funcgan._modules.torch_patches import Shared, replaced
from funcgan.errors import InputError

Group = dict[str, Any]
Slots = dict[str, Any]  # What the optimiser keeps for one parameter.
Holder = dict[Any, Any]  # A dict that a step may write to: slots, a group, or the optimiser's attributes.
Kept = dict[str, dict[str, Tensor]]  # A holder's values by their path, each as a "kind" and a "value".

_ABSENT = object()
# What a kept value was. Checkpoints store the position, so add only at the end.
_KINDS: tuple[Any, ...] = (
    *(_ABSENT, None, math.inf, -math.inf, bool, int, float),
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex128, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_FLAGS = ("foreach", "fused", "capturable", "differentiable")
# What torch itself, or a scheduler, puts on an optimiser and in its groups.
_TORCH_ATTRIBUTES = re.compile(r"(defaults|state|param_groups|_optimizer_.*_hooks|_opt_called|_warned_.*)$")
_TORCH_KEYS = ("params", "initial_lr", *_FLAGS)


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


def _unfit(optimizer: Any, reason: str) -> InputError:
    return InputError(
        f"{type(optimizer).__name__} {reason}, so a State cannot hold it. Use another optimiser, or write "
        "this one as a funcgan.optim.Optimizer."
    )


def _is_torch(optimizer: Any) -> bool:
    """These are known to write to their slots alone."""
    return type(optimizer).__module__.startswith("torch.optim.")


def _hyper(group: Group, device: torch.device) -> dict[str, Tensor]:
    return {
        name: torch.tensor(value, dtype=torch.float64, device=device)
        for name, value in settings_of(group).items()
        if value or name not in ("momentum", "weight_decay")
    }


def _copied(value: Any) -> Any:
    """`value`, so that writing to it in place leaves the user's as it is."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, torch.nn.Parameter) else leaf.clone()
        return copy.copy(leaf) if isinstance(leaf, np.ndarray | set) else leaf

    leaves, structure = _trees.flatten(value)
    return structure.unflatten(map(own, leaves))


def _twin(source: Any, groups: list[Group], slots: Holder, *, capturable: bool) -> Any:
    differentiable = torch.is_grad_enabled() and "differentiable" in source.param_groups[0]
    flags = dict(zip(_FLAGS, (False, False, capturable, differentiable), strict=True))
    twin: Any = object.__new__(type(source))
    # A scheduler leaves a `step` on the instance, which is bound to the user's own.
    vars(twin).update({name: value for name, value in vars(source).items() if name != "step"})
    twin.defaults, twin.state = source.defaults | {"differentiable": differentiable}, slots
    twin.param_groups = [group | {k: v for k, v in flags.items() if k in group} for group in groups]
    if not _is_torch(source):
        slots.update({key: value for key, value in source.state.items() if isinstance(key, str)})
        for place, holder in _holders(twin).items():
            # A setting stays the very tensor that `_TensorSettings` knows.
            settings = {*settings_of(source.param_groups[0]), "betas"} if place.isdecimal() else ()
            holder.update({k: _copied(x) for k, x in _own(place, holder).items() if k not in settings})
    return twin


def _try_step(twin: Any) -> None:
    try:
        twin.step()
    except (TypeError, RuntimeError) as error:
        raise _unfit(twin, f"cannot step on dense gradients alone ({error})") from error
    except Exception as error:
        raise InputError(f"A trial step of {type(twin).__name__} failed: {error}") from error


def _check_differentiable(twin: Any, gradients: dict[str, Tensor]) -> None:
    needed = torch.is_grad_enabled() and any(x.requires_grad for x in gradients.values())
    if needed and not twin.defaults["differentiable"]:
        name = type(twin).__name__
        raise InputError(f"{name}'s step cannot be differentiated. Use one of funcgan.optim here.")


def _holders(optimizer: Any, params: Mapping[str, Tensor] | None = None) -> dict[str, Holder]:
    """By place: a name, a group's number, or the path of one of `params`."""
    holders = {"self": vars(optimizer), "state": optimizer.state, "defaults": optimizer.defaults}
    holders |= {str(index): group for index, group in enumerate(optimizer.param_groups)}
    return holders | {f"slots/{path}": optimizer.state[param] for path, param in (params or {}).items()}


def _own(place: str, holder: Holder) -> Holder:
    """What the optimiser's class has put there."""
    if place == "self":
        return {k: x for k, x in holder.items() if not (_TORCH_ATTRIBUTES.match(k) or callable(x))}
    return {k: x for k, x in holder.items() if not isinstance(k, Tensor) and k not in _TORCH_KEYS}


def _outside(optimizer: Any, params: Mapping[str, Tensor] | None = None) -> dict[str, dict[str, Any]]:
    """Every value outside the slots, and in those of `params`, by place and path."""
    holders = _holders(optimizer, params)
    return {place: _trees.named_values(_own(place, holder)) for place, holder in holders.items()}


def _same(one: Any, other: Any, *, read: bool) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return read and torch.equal(one, other)
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)


def _changed(before: Mapping[str, Any], after: Mapping[str, Any], *, read: bool = False) -> list[str]:
    """Unless it may `read` them, it compares tensors by identity."""
    paths = {**before, **after}
    return [p for p in paths if not _same(before.get(p, _ABSENT), after.get(p, _ABSENT), read=read)]


def _versions(values: Holder) -> Holder:
    """How often each tensor has been written in place."""
    return tree.map(lambda x: 0 if x.is_inference() else x._version, values)  # noqa: SLF001


def _check_unchanged(twin: Any, before: Holder, after: Holder, kept: Mapping[str, Any]) -> None:
    """What a step wrote and the state has no room for would be lost."""
    for place in after:
        for path in _changed(before[place], after[place]):
            if path not in kept.get(place, ()):
                raise _unfit(twin, f"changes {path!r}, which it did not in two trial steps")


def _survey(source: Any, params: Mapping[str, Tensor]) -> list[dict[str, dict[str, Any]]]:
    """Copies of all that a twin over `params` holds, before and after each of two trial steps."""
    paths = {id(param): path for path, param in params.items()}
    # At the start of a warm-up every rate is 0, at which some optimisers return early.
    idle = all(is_zero(group.get("lr")) for group in source.param_groups)

    @torch.no_grad()
    def trial(*, fresh: bool) -> list[dict[str, dict[str, Any]]]:
        probes = {path: torch.full_like(param, 0.5) for path, param in params.items()}
        groups = [
            group
            | {"params": [probes[paths[id(param)]] for param in group["params"] if id(param) in paths]}
            | ({"lr": 1e-3} if idle else {})
            for group in source.param_groups
        ]
        slots = {probes[path]: source.state.get(param, {}) for path, param in params.items() if not fresh}
        state = defaultdict(dict, {probe: _copied(own) for probe, own in slots.items()})
        groups = [{k: x if k == "params" else _copied(x) for k, x in group.items()} for group in groups]
        twin = _twin(source, groups, state, capturable=False)
        seen = [_copied(_outside(twin, probes))]
        for gradient in (0.5, 0.25):
            for probe in probes.values():
                probe.grad = torch.full_like(probe, gradient)
            _try_step(twin)
            seen.append(_copied(_outside(twin, probes)))
        return seen

    try:  # From empty slots, so that a state's shapes do not depend on how far the optimiser has come.
        return trial(fresh=True)
    except InputError:
        return trial(fresh=False)


def _keeps_more_than_slots(source: Any) -> bool:
    if _is_torch(source):
        return False
    params = [param for group in source.param_groups for param in group["params"]]
    first, *later = _survey(source, {str(index): param for index, param in enumerate(params)})
    places = _holders(source)
    return any(_changed(first[place], seen[place], read=True) for seen in later for place in places)


def _is_storable(value: Any) -> bool:
    return value is None or value is _ABSENT or isinstance(value, int | float | Tensor)


def _restored(entry: dict[str, Tensor], old: Any) -> Any:
    kind, value = _KINDS[int(entry["kind"])], entry["value"]
    if isinstance(kind, torch.dtype):
        return value.to(old.device if isinstance(old, Tensor) else value.device, kind, copy=True)
    return kind(value.flatten()[0].item()) if isinstance(kind, type) else kind


def _load(holder: Holder, kept: Kept) -> None:
    left = dict(kept)
    for name, value in list(holder.items()):
        if isinstance(name, str) and any(path.startswith(f"{name}/") for path in left):
            old = _trees.named_values({name: value})
            new = [_restored(left.pop(path), x) if path in left else x for path, x in old.items()]
            holder[name] = _trees.flatten(value)[1].unflatten(new)
    for name, entry in left.items():
        holder[name] = _restored(entry, holder.get(name))
        if holder[name] is _ABSENT:
            del holder[name]


class _Whole:
    """For an optimiser that keeps more than slots. A twin gets each value as the Python type that it had,
    and so cannot be traced.

    The state takes every number and tensor, since one that looks like a setting may change later.
    """

    def __init__(self, source: torch.optim.Optimizer) -> None:
        self.source = source

    def init(self, params: Any) -> dict[str, Any]:
        source, device = self.source, tree.leaves(params)[0].device
        paths = {id(param): path for path, param in tree.named_leaves(params).items()}
        members = [{paths[id(p)]: p for p in g["params"] if id(p) in paths} for g in source.param_groups]
        own = {path: param for group in members for path, param in group.items()}
        hypers = [_hyper(group, device) for group in source.param_groups]
        seen, now = _survey(source, own), _outside(source)
        now |= {f"slots/{path}": _trees.named_values(source.state.get(p, {})) for path, p in own.items()}
        kept: dict[str, Kept] = {place: {} for place in now}
        for place in now:
            stages = [stage[place] for stage in seen]
            changed = {path for stage in stages for path in _changed(stages[0], stage, read=True)}
            hyper = hypers[int(place)] if place.isdecimal() else {}
            for path in sorted({path for stage in (now[place], *stages) for path in stage}):
                values = [stage.get(path, _ABSENT) for stage in (*stages[::-1], now[place])]
                if _is_setting(path, hyper) or (place == "defaults" and path not in changed):
                    continue
                if any(isinstance(value, torch.nn.Parameter) for value in values):
                    raise _unfit(source, f"holds parameters outside its groups, as {path!r}")
                if "/" in path and (place.startswith("slots/") or any(x is _ABSENT for x in values)):
                    raise _unfit(source, f"adds to a container, {path.partition('/')[0]!r}")
                if all(map(_is_storable, values)):
                    like = next((x for x in values if isinstance(x, Tensor) and x.ndim), None)
                    like = torch.empty((), dtype=torch.float64) if like is None else like
                    kept[place][path] = self._entry(path, values[-1], like.to(device))
                elif path in changed:
                    raise _unfit(source, f"changes {path!r}, which is no number or tensor")
        groups = [
            {"hyper": hyper, "order": {path: {} for path in group}}
            for hyper, group in zip(hypers, members, strict=True)
        ]
        return {"groups": groups, "kept": kept}

    def step(
        self, weights: dict[str, Tensor], gradients: dict[str, Tensor], state: dict[str, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        own = {path: weights[path].clone() for group in state["groups"] for path in group["order"]}
        moved = {path: param for path, param in own.items() if path in gradients}
        for path, param in moved.items():
            param.grad = gradients[path].clone()
        groups = [
            with_settings(group, {name: x.item() for name, x in lazily(kept["hyper"], kept).items()})
            | {"params": [own[path] for path in kept["order"]]}
            for group, kept in zip(self.source.param_groups, state["groups"], strict=True)
        ]
        twin = _twin(self.source, groups, defaultdict(dict), capturable=False)
        for place, holder in _holders(twin, own).items():
            _load(holder, state["kept"][place])
        before = _outside(twin, own)
        twin.step()
        _check_differentiable(twin, gradients)
        after, room = _outside(twin, own), {place: set(kept) for place, kept in state["kept"].items()}
        new_groups = []
        for index, (old, kept) in enumerate(zip(groups, state["groups"], strict=True)):
            room[str(index)] |= {path for path in after[str(index)] if _is_setting(path, kept["hyper"])}
            was, now = settings_of(old), settings_of(twin.param_groups[index])
            hyper = {name: x.new_full((), now[name]) for name, x in kept["hyper"].items()}
            if "lazy_ratio" in kept:  # The state holds them without the correction.
                hyper = lazily(hyper, {"lazy_ratio": 1 / kept["lazy_ratio"]})
            adapted = {name: x for name, x in hyper.items() if now[name] != was[name]}
            new_groups.append(kept | {"hyper": kept["hyper"] | adapted})
        _check_unchanged(twin, before, after, room)
        entries = {
            place: {p: self._entry(p, after[place].get(p, _ABSENT), old["value"]) for p, old in kept.items()}
            for place, kept in state["kept"].items()
        }
        return moved, state | {"groups": new_groups, "kept": entries}

    def write_back(self, state: dict[str, Any], params: dict[str, Tensor]) -> None:
        for group, kept in zip(self.source.param_groups, state["groups"], strict=True):
            group.update(with_settings(group, {name: float(x) for name, x in kept["hyper"].items()}))
        own = {path: params[path] for group in state["groups"] for path in group["order"]}
        for place, holder in _holders(self.source, own).items():
            _load(holder, state["kept"][place])

    def _entry(self, path: str, value: Any, like: Tensor) -> dict[str, Tensor]:
        """A scalar fills `like`: Prodigy keeps one zero in place of a weight that is all zeros."""
        if not _is_storable(value) or (isinstance(value, Tensor) and value.shape not in ((), like.shape)):
            raise _unfit(self.source, f"changes the type or shape of {path!r}")
        kind: Any
        if isinstance(value, Tensor):
            kind, stored = value.dtype, value.to(like).expand_as(like).clone()
        elif value is None or value is _ABSENT or math.isinf(value):  # Infinity would pass for a divergence.
            kind, stored = float(value) if isinstance(value, float) else value, torch.zeros_like(like)
        else:
            kind = next(base for base in (bool, int, float) if isinstance(value, base))
            stored = torch.full_like(like, value)
        return {"kind": torch.tensor(_KINDS.index(kind), device=like.device), "value": stored}


def _is_setting(path: str, hyper: Mapping[str, Tensor]) -> bool:
    return path in hyper or (bool(hyper) and path.startswith("betas/"))


class Adapter:
    """`init` and `write_back` take the user's own parameters, by which the optimiser knows its state."""

    def __init__(self, source: torch.optim.Optimizer) -> None:
        self.source = source
        self._numbers: dict[str, type] = {}  # The slots that are Python numbers.
        self._dtypes: dict[str, torch.dtype] = {}  # Of the scalar slots, which a state widens.
        self._starts_itself = False  # Whether its first step is unlike one from fixed first slots.
        if isinstance(source, torch.optim.SparseAdam):
            raise InputError(
                "SparseAdam takes only sparse gradients, and a step's are dense. Use torch.optim.Adam, with "
                "sparse=False in the embeddings."
            )
        if any(isinstance(value, torch.optim.Optimizer) for value in _trees.flatten(vars(source))[0]):
            raise _unfit(source, "wraps another optimiser")  # Whose step would move the user's own weights.
        self._whole = _Whole(source) if _keeps_more_than_slots(source) else None
        if self._whole is None:
            for group in source.param_groups:
                self._first_slots(group, group["params"][:1])

    def init(self, params: Any) -> dict[str, Any]:
        if self._whole:
            return self._whole.init(params)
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
            groups.append({"hyper": _hyper(group, device), "slots": slots, "started": started})
        return {"groups": groups}

    def update(self, gradients: Any, state: dict[str, Any], params: Any) -> tuple[Any, dict[str, Any]]:
        weights, known = tree.named_leaves(params), tree.named_leaves(gradients)
        step = self._whole.step if self._whole else self._step_slots
        moved, state = step(weights, known, state)
        updates = iter(moved[path] - weight if path in moved else None for path, weight in weights.items())
        return tree.map(lambda _: next(updates), params), state

    def _step_slots(
        self, weights: dict[str, Tensor], known: dict[str, Tensor], state: dict[str, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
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
        return moved, state | {"groups": groups}

    def write_back(self, state: dict[str, Any], params: Any) -> None:
        own = tree.named_leaves(params)
        if self._whole:
            self._whole.write_back(state, own)
            return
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
        twin = _twin(self.source, groups, slots, capturable=not isinstance(self.source, torch.optim.Adam))
        before = {} if _is_torch(twin) else _outside(twin)
        versions = _versions(before)
        with _compiling(), _TensorSettings(settings):
            twin.step()
        if before:
            _check_unchanged(twin, versions, _versions(before), {})
            _check_unchanged(twin, before, _outside(twin), {})
        _check_differentiable(twin, gradients)
        names = {path: list(own) for kept in state["groups"] for path, own in kept["slots"].items()}
        return moved, {
            path: {name: self._stored(name, slots[param][name], param.device) for name in names[path]}
            for path, param in moved.items()
        }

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
                    raise _unfit(self.source, f"keeps a {type(value).__name__} in its state, as {name!r}")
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
            _try_step(_twin(self.source, [group | {"params": probes}], state, capturable=False))
        for own, probe in zip(slots, probes, strict=True):
            own.update(state[probe])  # It may have put another dict in this one's place.
        kept = (x for own in slots for x in own.values() if isinstance(x, Tensor | int | float))
        return [*probes, *map(torch.as_tensor, kept)]

    def _stored(self, name: str, value: Any, device: torch.device) -> Tensor:
        """Scalars are kept in float64, in which torch works with them once it has read them."""
        wide = name in self._dtypes or name in self._numbers
        return torch.as_tensor(value, dtype=torch.float64 if wide else None, device=device)

    def _given(self, slots: dict[str, Tensor]) -> Slots:
        return {
            name: self._numbers[name](value) if name in self._numbers else value.clone()
            for name, value in slots.items()
        }
