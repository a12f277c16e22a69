"""Imports point one way, recipes and examples use the public API, and each private torch API has one home."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    path for path in (ROOT / "funcgan").rglob("*.py") if path.parent.name + path.stem != "funcgan__init__"
)
LAYERS = [
    "errors _trees _checks _files _patterns",
    "tree random _packing _collectives _modules _transforms _latents distributed",
    "schedules optim _torch_optim losses _input_gradients jacobians penalties",
    "_compiler",
    "_engine",
    "data metrics nets augment",
    "recipes testing",
    "training",
    "cli",
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}


def imported(path):
    """Dotted names, each as far as the statement spells it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    import funcgan

    part = name.split(".")[1]
    return part if part in LEVEL else getattr(funcgan, part).__module__.split(".")[1]


def test_imports_point_down():
    upward = [
        (path.name, name)
        for path in SOURCES
        for name in imported(path)
        if name.startswith("funcgan.")
        and LEVEL[part_of(name)] > LEVEL[path.relative_to(ROOT / "funcgan").parts[0].removesuffix(".py")]
    ]
    assert len(SOURCES) > 50 and upward == []


@pytest.mark.parametrize("folder", ["funcgan/recipes", "examples"])
def test_only_the_public_api_is_used(folder):
    paths = list((ROOT / folder).glob("*.py"))
    names = [name for path in paths for name in imported(path) if re.match(r"funcgan.*\._", name)]
    assert (
        paths
        and [name for name in names if not name.startswith(("funcgan.recipes.", "funcgan._checks"))] == []
    )
    assert [
        path.name for path in paths if re.search(r"\b(ctx|game|fg|run)\._", path.read_text(encoding="utf-8"))
    ] == []


@pytest.mark.parametrize(
    ("api", "home"),
    [
        (r"\b_pytree", "_trees.py"),
        ("_python_dispatch", "(_modules/torch_patches|_compiler/trace).py"),
        ("_c10d_functional", "_collectives.py"),
        (r"torch\._C\b", "(_transforms|_compiler/cpu/cache).py"),
        (r"torch\._subclasses|torch\._decomp|proxy_tensor", "_compiler/trace.py"),
        (r"torch\._(inductor|functorch|prims_common)", "_compiler/(cpu/|handover.py)"),
    ],
)
def test_a_private_torch_api_has_one_home(api, home):
    users = [path.as_posix() for path in SOURCES if re.search(api, path.read_text(encoding="utf-8"))]
    assert users and [user for user in users if not re.search(f"funcgan/{home}", user)] == []


def test_importing_funcgan_loads_nothing_heavy():
    heavy = "{'pandas', 'sklearn', 'scipy', 'matplotlib', 'typer', 'transformers', 'torch._inductor'}"
    script = f"import sys, funcgan; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "[]"
