"""Traces a pure function of pytrees to one graph, improves the graph, and compiles it."""
