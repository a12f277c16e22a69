"""Assertions for tests of games, and a check of your own modules. They work under any test runner."""

from funcgan.testing._asserts import (
    assert_finite,
    assert_pure,
    assert_shape,
    assert_trees_close,
    max_compiles,
)
from funcgan.testing._check_module import Finding, ModuleReport, check_module
from funcgan.testing._variants import variants

__all__ = [
    "Finding",
    "ModuleReport",
    "assert_finite",
    "assert_pure",
    "assert_shape",
    "assert_trees_close",
    "check_module",
    "max_compiles",
    "variants",
]
