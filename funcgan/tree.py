"""Pytrees: tensors nested in dicts, lists, tuples and `State`s. Other values pass through untouched."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

from funcgan.errors import InputError

__all__ = ["global_norm", "leaves", "map", "named_leaves", "stack"]

T = TypeVar("T")


def map(function: Callable[..., Any], tree: T, *others: Any) -> T:
    """`function` applied to each tensor of `tree`, and to what the `others` hold in the same place."""
    values, structure = _pytree.tree_flatten(tree)
    try:
        columns = [structure.flatten_up_to(other) for other in others]
    except ValueError as error:
        raise InputError(f"The trees differ in structure: {error}") from None
    rows = zip(values, *columns, strict=True)
    return structure.unflatten([function(*row) if isinstance(row[0], Tensor) else row[0] for row in rows])


def leaves(tree: Any) -> list[Tensor]:
    """The tensors of `tree`, in order."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def named_leaves(tree: Any) -> dict[str, Tensor]:
    """The tensors of `tree` by path, such as `"params/critic/0.weight"`."""
    return {path: leaf for path, leaf in _named_values(tree).items() if isinstance(leaf, Tensor)}


def stack(trees: Sequence[T]) -> T:
    """One tree whose tensors have a new first axis over `trees`."""
    return map(lambda *tensors: torch.stack(tensors), *trees)


def global_norm(tree: Any) -> Tensor:
    """The Euclidean norm of all the tensors together."""
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(leaf) for leaf in leaves(tree)]))


def _named_values(tree: Any) -> dict[str, Any]:
    return {
        "/".join(_path_part(entry) for entry in path): leaf
        for path, leaf in _pytree.tree_flatten_with_path(tree)[0]
    }


def _path_part(entry: Any) -> str:
    return str(next((getattr(entry, kind) for kind in ("key", "idx", "name") if hasattr(entry, kind)), entry))


def _flatten(tree: Any) -> tuple[list[Any], Hashable]:
    return _pytree.tree_flatten(tree)


def _unflatten(structure: Any, values: Iterable[Any]) -> Any:
    return structure.unflatten(values)


def _register(cls: type, fields: Sequence[str]) -> None:
    """Makes `cls`, whose constructor takes `fields` in order, a node of pytrees, torch's included."""
    _pytree.register_pytree_node(
        cls,
        lambda node: ([getattr(node, field) for field in fields], None),
        lambda values, _: cls(*values),
        flatten_with_keys_fn=lambda node: (
            [(_pytree.GetAttrKey(field), getattr(node, field)) for field in fields],
            None,
        ),
    )
