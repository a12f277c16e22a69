"""The example scripts that `funcgan train` runs."""

import ast
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from funcgan import _checks

RECIPES = ("wgan-gp", "gan", "r3gan", "stylegan2", "unrolled-gan", "cluster-gan", "adda", "dann", "tabular")

_PACKAGE = Path(__file__).resolve().parents[1]


def scripts() -> dict[str, Path]:
    """A wheel has them inside the package; a checkout has them beside it."""
    folder = _PACKAGE / "_examples" if (_PACKAGE / "_examples").is_dir() else _PACKAGE.parent / "examples"
    return {name: folder / f"{name.replace('-', '_')}.py" for name in RECIPES}


def listing() -> str:
    def title(path: Path) -> str:
        return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]

    return "\n".join(f"  {name:14}{title(path)}" for name, path in scripts().items())


def run(recipe: str, args: Sequence[str]) -> None:
    recipe = recipe.replace("_", "-")
    _checks.one_of("recipe", recipe, scripts())
    path = scripts()[recipe]
    spec = importlib.util.spec_from_file_location(f"funcgan._examples.{path.stem}", path)
    assert spec is not None and spec.loader is not None
    script = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = script  # Dataclasses look their module up.
    spec.loader.exec_module(script)
    script.main(args, name=f"funcgan train {recipe}")
