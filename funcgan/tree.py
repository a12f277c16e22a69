"""Pytrees: tensors nested in dicts, lists, tuples and `State`s. Other values pass through untouched."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from funcgan import _trees
from funcgan.errors import InputError

__all__ = ["global_norm", "leaves", "map", "named_leaves", "stack"]

T = TypeVar("T")


def map(function: Callable[..., Any], tree: T, *others: Any) -> T:
    """`function` applied to each tensor of `tree`, and to what the `others` hold in the same place.

    Args:
        function: Takes a tensor, and one value from each of the others.
        tree: A pytree.
        others: Trees of the same structure.
    """
    values, structure = _trees.flatten(tree)
    try:
        columns = [structure.flatten_up_to(other) for other in others]
    except ValueError as error:
        raise InputError(f"The trees differ in structure: {error}") from None
    rows = zip(values, *columns, strict=True)
    return structure.unflatten([function(*row) if isinstance(row[0], Tensor) else row[0] for row in rows])


def leaves(tree: Any) -> list[Tensor]:
    """The tensors of `tree`, in order.

    Args:
        tree: A pytree.
    """
    return [leaf for leaf in _trees.flatten(tree)[0] if isinstance(leaf, Tensor)]


def named_leaves(tree: Any) -> dict[str, Tensor]:
    """The tensors of `tree` by path, such as `"params/critic/0.weight"`.

    Args:
        tree: A pytree.
    """
    return {path: leaf for path, leaf in _trees.named_values(tree).items() if isinstance(leaf, Tensor)}


def stack(trees: Sequence[T]) -> T:
    """One tree whose tensors have a new first axis over `trees`.

    Args:
        trees: Trees of one structure.
    """
    return map(lambda *tensors: torch.stack(tensors), *trees)


def global_norm(tree: Any) -> Tensor:
    """The Euclidean norm of all the tensors together.

    Args:
        tree: A pytree.
    """
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(leaf) for leaf in leaves(tree)]))
