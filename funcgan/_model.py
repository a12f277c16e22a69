"""Any `nn.Module` as a pure function of its parameters and buffers."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from funcgan import tree
from funcgan._modules import layers
from funcgan._modules.blame import Caller, culprit
from funcgan._modules.checkpointing import no_recomputation
from funcgan._modules.copying import copy_and_tensors, private_copy, slots, submodules, unwrap
from funcgan._modules.draws import KeyedDraws
from funcgan.errors import InputError

Tensors = dict[str, Tensor]
Selector = int | str | Callable[[Any], Any]


def _select(outputs: Any, selector: Selector) -> Any:
    if callable(selector):
        return selector(outputs)
    if isinstance(outputs, Tensor):
        raise InputError(f"pick(module, {selector!r}) got a single tensor. Pass the module without pick.")
    try:
        by_item = isinstance(selector, int) or isinstance(outputs, Mapping)
        return outputs[selector] if by_item else getattr(outputs, str(selector))
    except (LookupError, AttributeError, TypeError):
        found = ", ".join(tree.named_leaves(outputs))
        raise InputError(f"The module has no output {selector!r}. Pick one of: {found}.") from None


class _Picked(nn.Module):
    def __init__(self, module: nn.Module, selector: Selector) -> None:
        super().__init__()
        self.module = module
        self.selector: Selector = selector

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _select(self.module(*args, **kwargs), self.selector)


def pick(module: nn.Module, output: Selector) -> nn.Module:
    """`module`, returning one of its outputs: by index, by key or attribute, or through a function."""
    return _Picked(module, output)


def _canonical_names(named: Tensors) -> dict[str, str]:
    """Each slot's name, mapped to the first name of the tensor in it."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in named.items()}


def _refuse_unusable(module: nn.Module) -> None:
    for name, layer in submodules(module):
        where = f"Submodule {name!r} ({type(layer).__name__})" if name else type(layer).__name__
        if isinstance(layer, torch.jit.ScriptModule):
            raise InputError(f"{where} is TorchScript. Pass the module as it was before torch.jit.")
        if any(map(nn.parameter.is_lazy, (*layer.parameters(recurse=False), *layer.buffers(recurse=False)))):
            raise InputError(f"{where} is lazy, and has no weights yet. Call the module once on a batch.")


class Model:
    """A stateless view of `module`, which is never changed. Safe to call from several threads.

    In training mode a submodule that was left in eval mode stays there, unless the whole module was.
    """

    def __init__(self, module: nn.Module, name: str | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(
                f"{f'Net {name!r}' if name else 'A model'} must be an instance of torch.nn.Module, "
                f"not {module!r}."
            )
        self._selector: Selector | None = None
        if isinstance(module, _Picked):
            self._selector = module.selector
            module = module.module
        _refuse_unusable(module)
        self._label = f"Net {name!r}" if name else type(module).__name__
        self._source = unwrap(module)
        self._template, self._held = copy_and_tensors(module)
        named = slots(self._template, buffers=False)
        self._param_slots = _canonical_names(named)
        self._buffer_slots = _canonical_names(slots(self._template, buffers=True))
        self._trainable = [n for n in dict.fromkeys(self._param_slots.values()) if named[n].requires_grad]
        # Rows are renormalised as they are looked up, so these weights depend on the batch.
        self._renormed = [
            self._param_slots[slot]
            for prefix, layer in submodules(self._template)
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
            if (slot := f"{prefix}.weight".lstrip(".")) in self._param_slots
        ]
        self._local = threading.local()

    def init(self, weights: nn.Module | Mapping[str, Tensor] | None = None) -> tuple[Tensors, Tensors]:
        """Copies of the module's parameters and buffers, or of `weights`: a like module or a state dict."""
        own = slots(self._source, buffers=False) | slots(self._source, buffers=True)
        given = own if weights is None else self._matched(weights)

        def copies(names: dict[str, str]) -> Tensors:
            return {
                name: given[name].detach().to(own[name], copy=True, memory_format=torch.contiguous_format)
                for name in dict.fromkeys(names.values())
            }

        return copies(self._param_slots), copies(self._buffer_slots)

    def _matched(self, weights: nn.Module | Mapping[str, Tensor]) -> Tensors:
        if isinstance(weights, nn.Module):
            weights = Model(weights)._template.state_dict()
        donor = private_copy(self._template, {id(t): _detached_like(t, t) for t in self._own_tensors()})
        try:
            donor.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"{self._label} does not fit the weights given. {error}") from None
        return slots(donor, buffers=False) | slots(donor, buffers=True)

    def _own_tensors(self) -> list[Tensor]:
        return [*self._template.parameters(), *self._template.buffers()]

    def apply(
        self,
        params: Tensors,
        buffers: Tensors,
        *args: Any,
        key: Tensor | None = None,
        training: bool = True,
        **kwargs: Any,
    ) -> tuple[Any, Tensors]:
        """The module's output and its new buffers. Dropout and other noise draw from `key`."""

        def required_key() -> Tensor:
            if key is None:
                raise InputError("It draws random numbers. Pass key=funcgan.random.key(seed).")
            return key

        for kind, given, names in (
            ("params", params, self._param_slots),
            ("buffers", buffers, self._buffer_slots),
        ):
            if difference := sorted(set(given) ^ set(names.values())):
                raise InputError(f"{kind} must have the names that init() gives; these differ: {difference}.")
        with KeyedDraws(required_key):
            return self._call(tree.map(torch.clone, params), buffers, args, kwargs, training=training)

    def module(self, params: Tensors, buffers: Tensors) -> nn.Module:
        """An ordinary module that holds copies of these tensors."""
        template = slots(self._template, buffers=False) | slots(self._template, buffers=True)
        values = params | buffers
        return private_copy(
            self._template,
            {id(template[name]): _detached_like(template[name], values[name]) for name in values},
        )

    def _call(
        self,
        params: Tensors,
        buffers: Tensors,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        training: bool,
        method: str = "",
    ) -> tuple[Any, Tensors]:
        """As `apply`, where the caller keys the noise and owns `params`, which a module may write to."""
        caller = self._caller(training)
        # Clones, made inside any torch.func transform, take the module's in-place writes.
        fresh = {name: buffer.clone() for name, buffer in buffers.items()}
        tensors = {f"net.{slot}": params[name] for slot, name in self._param_slots.items()}
        tensors |= {f"net.{slot}": fresh[name] for slot, name in self._buffer_slots.items()}
        inputs = tree.map(torch.clone, (args, kwargs))
        try:
            with no_recomputation():
                outputs = torch.func.functional_call(caller, tensors, (method, *inputs), tie_weights=False)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            given = ", ".join(f"{leaf.dtype} {tuple(leaf.shape)}" for leaf in tree.leaves(inputs))
            where = culprit(error) or "its call"
            raise InputError(
                f"{self._label}, given {given or 'no tensor'}, failed in {where}: {error}"
            ) from error
        outputs = outputs if method else self._picked(outputs)
        return outputs, {name: tensors[f"net.{name}"].detach() for name in buffers}

    def _picked(self, outputs: Any) -> Any:
        return outputs if self._selector is None else _select(outputs, self._selector)

    def _wrapped(self, module: nn.Module) -> nn.Module:
        """`module`, under the same `pick` as this model's."""
        return module if self._selector is None else pick(module, self._selector)

    def _caller(self, training: bool) -> Caller:
        # functional_call swaps tensors in place, so threads cannot share a module.
        callers = vars(self._local).setdefault("callers", {})
        if training not in callers:
            # Tensors are shared: one cannot be deep-copied while tracing, or inside a transform.
            private = private_copy(self._template, self._held)
            if not (training and private.training):
                private.train(training)
            layers.substitute(private)
            callers[training] = Caller(private)
        return callers[training]

    @contextmanager
    def _throwaway_copies(self) -> Iterator[None]:
        """For tracing: keeps fake tensors out of the lasting copies, and refuses state kept in Python."""
        lasting = vars(self._local).get("callers", {})
        self._local.callers = {}
        used = [self._caller(training).net for training in (True, False)]
        before = [_plain_attributes(net) for net in used]
        try:
            yield
        finally:
            self._local.callers = lasting
        for net, old in zip(used, before, strict=True):
            for name, value in _plain_attributes(net).items():
                was = old.get(name, value)
                if was is not value and (
                    isinstance(was, Tensor) or isinstance(value, Tensor) or was != value
                ):
                    raise InputError(
                        f"{self._label} changes its attribute {name!r} when called. Make it a buffer."
                    )


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Numbers and tensors that are neither parameters, buffers, nor recomputed from them by a hook."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Number | Tensor)
        and not any(hasattr(layer, name + suffix) for suffix in ("_orig", "_g", "_bar"))
    }


def _detached_like(slot: Tensor, value: Tensor) -> Tensor:
    copy = value.detach().clone()
    return nn.Parameter(copy, slot.requires_grad) if isinstance(slot, nn.Parameter) else copy
