"""Passes what a user sets on their module between steps, such as a fade-in weight, to its private copies."""

import copy
import functools
import operator
import threading
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from funcgan._base import packing, walking
from funcgan._modules.collectors import collectors_of
from funcgan._modules.copying import submodules
from funcgan._modules.parameters import HOOKS
from funcgan.errors import FuncganWarning

_MACHINERY = frozenset(vars(nn.Module()))
_STRUCTURE = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_MAX_ITEMS, _MAX_DEPTH = 1024, 3  # Larger containers and arrays, and deeper ones, are not watched.
_ABSENT = object()
_hooks_of = operator.attrgetter(*HOOKS)

Holder = dict[Any, Any] | list[Any]


def _items(holder: Holder) -> dict[Any, Any]:
    return holder if isinstance(holder, dict) else dict(enumerate(holder))


def _holder(value: Any) -> Holder | None:
    """The dict or list in which `value` keeps its contents, if those are watched."""
    if not isinstance(value, dict | list):
        value = None if isinstance(value, torch.optim.Optimizer) else walking.data_attributes(value)
    return value if value is not None and len(value) <= _MAX_ITEMS else None


def _inner_holders(skipped: Collection[int], found: walking.Found) -> Iterator[walking.Named]:
    for key, item in _items(found.value).items() if found.depth < _MAX_DEPTH else ():
        is_setting = (found.depth or key not in _MACHINERY) and id(item) not in skipped
        if is_setting and (holder := _holder(item)) is not None:
            yield f"{found.name}.{key}".lstrip("."), holder


def _holders(module: nn.Module) -> dict[str, Holder]:
    """Each dict or list in which the module keeps an attribute, or a part of one, by its path."""
    found: dict[str, Holder] = {}
    collectors = collectors_of(module)  # The copies use the user's own.
    inner = functools.partial(_inner_holders, collectors.shared | collectors.linked)
    for prefix, layer in submodules(module):
        roots = [(prefix, vars(layer))] if len(vars(layer)) <= _MAX_ITEMS else []
        found |= {path: holder for path, holder, _ in walking.walk(roots, inner, repeats=True)}
        # The buffers of torch's own layers are statistics, never settings.
        stock = type(layer).__module__.startswith("torch.")
        for name in _STRUCTURE if stock else (*_STRUCTURE, "_buffers"):
            found[f"{prefix}.{name}".lstrip(".")] = vars(layer)[name]
    return found


def _version(array: Tensor | np.ndarray) -> Any:
    """A value that changes whenever the array is written to."""
    return array._version if isinstance(array, Tensor) else array.tobytes()  # noqa: SLF001


def _has_version(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.requires_grad and not value.is_inference()
    return isinstance(value, np.ndarray) and value.size <= _MAX_ITEMS


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    try:
        return type(first) is type(second) and bool(np.all(first == second))
    except (RuntimeError, ValueError):
        return False


class Settings:
    """Watches the user's module `source`, and applies its changes to `template` and to `copies`.

    `of_mode` are the attributes that follow from the module's mode, which each copy has its own of.
    """

    def __init__(self, source: nn.Module, template: nn.Module, label: str, of_mode: Collection[str]) -> None:
        self._source, self._template, self._label, self._of_mode = source, template, label, of_mode
        self._params = {name: x for name, x in source.named_parameters() if x.requires_grad}
        self._hooks = self._hooks_now(copied=True)
        self.copies: list[nn.Module] = []
        # The old and the new value of each buffer that the user has set.
        self._buffers: dict[str, tuple[Tensor | None, Tensor]] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._remember()

    def start(self) -> None:
        """Call this when a new state copies the module's buffers, which leaves no change to them pending."""
        self.follow()
        self._buffers.clear()

    def follow(self) -> bool:
        """Applies any changes. Returns whether the user has set a buffer, which only a state can take."""
        if (hooks := self._hooks_now()) != self._hooks:
            for name, new, old in zip(self._params, hooks, self._hooks, strict=True):
                if any((x or {}) != (y or {}) for x, y in zip(new, old, strict=True)):
                    self._warn(name, "its gradient hooks are fixed. Make a new game")
            self._hooks = self._hooks_now(copied=True)
        try:
            if self._live == self._saved and list(map(_version, self._arrays)) == self._versions:
                return bool(self._buffers)
        except (RuntimeError, ValueError):  # An array was replaced, and == has no single answer.
            pass
        with self._lock:
            self._adopt_changes()
            self._remember()
        return bool(self._buffers)

    def buffers_set(self, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        """The scalar buffers that the user has set since the last step, to replace those in `buffers`."""
        taken = {}
        while self._buffers:
            name, (was, now) = self._buffers.popitem()
            held = buffers.get(name)
            if held is None or _equal(held, now):
                continue
            if was is not None and now.shape == was.shape and bool((held == was.to(held)).all()):
                taken[name] = now.detach().to(held).expand_as(held).clone()
            else:
                self._warn(name, "the state has its own copy of that buffer. Set it with state.replace")
        return taken

    def _hooks_now(self, *, copied: bool = False) -> list[tuple[Any, ...]]:
        hooks = list(map(_hooks_of, self._params.values()))
        return [tuple(map(copy.copy, pair)) for pair in hooks] if copied else hooks

    def _remember(self) -> None:
        holders = _holders(self._source)
        self._paths, self._live = list(holders), list(holders.values())
        self._saved = [dict(x) if isinstance(x, dict) else list(x) for x in self._live]
        self._arrays = [x for holder in self._live for x in _items(holder).values() if _has_version(x)]
        self._versions = list(map(_version, self._arrays))
        self._scalars = {id(x): x.clone() for x in self._arrays if isinstance(x, Tensor) and x.numel() == 1}

    def _adopt_changes(self) -> None:
        written = {
            id(x) for x, version in zip(self._arrays, self._versions, strict=True) if _version(x) != version
        }
        copies = [_holders(module) for module in (self._template, *self.copies)]
        for path, live, saved in zip(self._paths, self._live, self._saved, strict=True):
            now, was = _items(live), _items(saved)
            for key in {**was, **now}:
                new, old = now.get(key, _ABSENT), was.get(key, _ABSENT)
                if key in _MACHINERY or (new is old and id(new) not in written):
                    continue
                if path in self._of_mode or f"{path}.{key}".lstrip(".") in self._of_mode:
                    continue
                prefix, _, last = path.rpartition(".")
                if last == "_buffers":
                    if isinstance(new, Tensor):
                        self._buffers[f"{prefix}.{key}".lstrip(".")] = (self._scalars.get(id(old)), new)
                elif last in _STRUCTURE:
                    self._warn(path, "its layers and hooks are fixed. Make a new game")
                # One with a gradient was left by a call of the user's own.
                elif not (isinstance(new, Tensor) and new.requires_grad):
                    self._adopt([own[path] for own in copies if path in own], path, key, new)

    def _adopt(self, holders: list[Holder], path: str, key: Any, new: Any) -> None:
        name = f"{path}.{key}".lstrip(".")
        values = [_items(holder).get(key, _ABSENT) for holder in holders]
        layout, leaves = packing.pack(new)
        if any(isinstance(getattr(x, "__self__", x), nn.Module) for x in layout.fixed) or any(
            isinstance(x, Tensor) and x.requires_grad for x in leaves
        ):
            self._warn(name, "it refers to layers or weights, which are fixed. Make a new game")
        elif isinstance(new, int | float | Tensor) and not all(_equal(x, values[0]) for x in values):
            self._warn(name, "its forward pass has moved the game's own copy. Keep that value in a buffer")
        elif all(_has_version(x) and packing.pack(x)[0] is layout for x in values) and isinstance(
            new, Tensor
        ):
            for value in values:
                value.copy_(new)  # In place, so that a compiled step reads it.
        else:
            for holder in holders:
                value = new if new is _ABSENT else copy.deepcopy(new)
                if isinstance(holder, list):
                    holder[key : None if new is _ABSENT else key + 1] = [] if new is _ABSENT else [value]
                elif new is _ABSENT:
                    holder.pop(key, None)
                else:
                    holder[key] = value

    def _warn(self, name: str, why: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(
                f"{self._label} was changed at {name!r}, which has no effect on training: {why}.",
                FuncganWarning,
                stacklevel=2,
            )
