"""The home of torch's private pytree API."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from torch.utils import _pytree


class Structure(Protocol):
    """A tree less its leaves."""

    def unflatten(self, leaves: Iterable[Any]) -> Any: ...

    def flatten_up_to(self, tree: Any) -> list[Any]: ...


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Every leaf, tensor or not."""
    return _pytree.tree_flatten(tree)


def children(node: Any) -> tuple[list[Any], Structure] | None:
    """One level of a container that torch knows; `None` for anything else."""
    leaves, structure = _pytree.tree_flatten(node, lambda value: value is not node)
    return None if structure.is_leaf() else (leaves, structure)


def named_values(tree: Any, whole: type | None = None) -> dict[str, Any]:
    """Every leaf by its path. An instance of `whole` counts as one."""
    leaves = _pytree.tree_flatten_with_path(tree, lambda node: type(node) is whole)[0]
    return {"/".join(map(_path_part, path)): leaf for path, leaf in leaves}


def _path_part(entry: Any) -> str:
    return str(next((getattr(entry, kind) for kind in ("key", "idx", "name") if hasattr(entry, kind)), entry))


class _Rider:
    """Travels in a tree's structure, and never makes two structures differ."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rider)

    def __hash__(self) -> int:
        return 0


def register(cls: Callable[..., Any], fields: Sequence[str], rider: str) -> None:
    """Makes `cls(*fields, rider)` a pytree node. The rider is no leaf: `torch.func` takes only tensors."""
    _pytree.register_pytree_node(
        cls,  # type: ignore[arg-type]
        lambda node: ([getattr(node, field) for field in fields], _Rider(getattr(node, rider))),
        lambda values, context: cls(*values, context.value),
        flatten_with_keys_fn=lambda node: (
            [(_pytree.GetAttrKey(field), getattr(node, field)) for field in fields],
            _Rider(getattr(node, rider)),
        ),
    )
