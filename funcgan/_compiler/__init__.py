"""Traces a pure function of pytrees to one graph, improves the graph, and compiles it."""

from funcgan._compiler.dispatch import Compiler

__all__ = ["Compiler"]
