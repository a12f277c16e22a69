"""The code on the engine's pages runs."""

import re
from pathlib import Path

import pytest

from funcgan.testing import assert_finite


def run(page):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.S)
    names = {}
    exec(code, names)
    return names


def test_checking_a_module():
    assert run("modules")["report"].per_sample.exact


@pytest.mark.parametrize(("page", "result"), [("precision", "loss"), ("distributed", "info")])
def test_a_step(page, result):
    assert_finite(run(page)[result])
