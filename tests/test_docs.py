"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import funcgan as fg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "info"),
        ("docs/jit.md", "slope"),
        ("docs/tutorial.md", "samples"),
        ("docs/own-recipe.md", "best"),
        ("docs/recipes.md", "info"),
        ("docs/precision.md", "loss"),
        ("docs/distributed.md", "info"),
        ("docs/nets.md", "augmented"),
        ("docs/tables.md", "state"),
        ("docs/modules.md", None),
    ],
)
def test_the_code_runs(page, result, traced, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S):
        exec(code, names)
    if result is None:
        assert names["report"].per_sample.exact
    else:
        fg.testing.assert_finite(names[result])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
