"""A generator as JSON, so that a run folder can rebuild it without pickle.

Specs are stored in checkpoints: a class or an argument named here can never be renamed.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TypeVar, cast

from torch import nn

from funcgan._files import JsonObject
from funcgan.errors import InputError

Spec = JsonObject
Init = TypeVar("Init", bound=Callable[..., None])

# The layers of a plain nn.Sequential, such as `mlp` returns, with the arguments that they keep as attributes.
_NORM = ("num_features", "eps", "momentum", "affine", "track_running_stats")
_LAYERS: dict[str, tuple[str, ...]] = {
    "Linear": ("in_features", "out_features", "bias"),
    "BatchNorm1d": _NORM,
    "Unflatten": ("dim", "unflattened_size"),
    "LeakyReLU": ("negative_slope",),
    "ELU": ("alpha",),
    "GELU": ("approximate",),
    **dict.fromkeys(("ReLU", "SiLU", "Sigmoid", "Tanh", "Identity"), ()),
}
_RECORDED: set[str] = set()


def recorded(init: Init) -> Init:
    """Makes a constructor remember its arguments. One that is a module must be kept under its own name."""
    _RECORDED.add(init.__qualname__.split(".")[0])

    @functools.wraps(init)
    def remembering(self: nn.Module, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        bound = inspect.signature(init).bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = list(bound.arguments.items())[1:]
        arguments = {name: None if isinstance(value, nn.Module) else value for name, value in given}
        vars(self)["_made_from"] = arguments, _outline(self)

    return cast(Init, remembering)


def _outline(module: nn.Module) -> tuple[str, list[str]]:
    return repr(module), [name for name, _ in module.named_parameters()]


def describe(module: nn.Module) -> Spec | None:
    """None for a class of the user's own, and for a net that was altered after it was made."""
    kind, name = type(module), type(module).__name__
    # torch has no public way to ask for a module's hooks.
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):  # noqa: SLF001
        return None
    parts: dict[str, nn.Module] = {}
    if kind is nn.Sequential:
        arguments, parts = {}, dict(module.named_children())
        if len(parts) < len(cast(nn.Sequential, module)):  # One layer is in it twice.
            return None
    elif name in _LAYERS and kind is getattr(nn, name):
        arguments = {
            key: module.bias is not None if key == "bias" else getattr(module, key) for key in _LAYERS[name]
        }
    elif name in _RECORDED and kind.__module__.startswith("funcgan.nets."):
        arguments, outline = vars(module)["_made_from"]
        if outline != _outline(module):
            return None
        parts = {key: part for key, part in module.named_children() if key in arguments}
        arguments = {key: value for key, value in arguments.items() if key not in parts}
    else:
        return None
    specs = [[key, describe(part)] for key, part in parts.items()]
    if any(spec is None for _, spec in specs):
        return None
    return {"class": name, "arguments": arguments, "parts": specs}


def build(spec: Spec) -> nn.Module:
    from funcgan import nets

    name, parts = spec["class"], {key: build(part) for key, part in spec["parts"]}
    if name == "Sequential":
        layers = nn.Sequential()
        for key, part in parts.items():
            layers.add_module(key, part)
        return layers
    if name not in _LAYERS and name not in _RECORDED:
        raise InputError(f"This funcgan has no net named {name!r}. Upgrade funcgan.")
    return getattr(nn if name in _LAYERS else nets, name)(**spec["arguments"], **parts)
