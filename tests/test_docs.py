"""The manual's code runs as a script does, and its links lead somewhere."""

import contextlib
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import funcgan as fg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Pages whose code traces a graph. The code of any other page must run eagerly, which keeps it quick.
TRACING = {"README.md", "tutorial.md", "compiling.md", "evaluation.md", "sharding.md"}
# Their code needs other libraries, so tests/libraries runs it.
IN_LIBRARIES = {"finetuning.md", "distilling.md"}


def code_of(page):
    blocks = re.findall(r"^```py(?:thon)?\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    return "\n\n".join(blocks)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def check_readme(names):
    first = dict(names["critic"].named_parameters())
    assert not torch.equal(names["weights"]["0.weight"], first["0.weight"])
    assert names["state"].step == 20 and names["game"].compiled and names["samples"].shape == (16, 2)


def check_tutorial(names):
    assert read_json("runs/tutorial/summary.json")["step"] == 30
    assert Path("runs/tutorial/samples.png").exists()
    trained = load_file("runs/tutorial/checkpoint.safetensors")["params/generator/0.weight"]
    assert torch.equal(torch.load("checkpoint.pt")["netG"]["0.weight"], trained)
    assert names["samples"].shape == (16, 1, 8, 8)
    assert names["info"]["r1/penalty"].shape == (8,) and names["best"].step == 1


def check_compiling(names):
    assert names["slope"] < 0 and names["report"].per_sample.exact


def check_recipes(names):
    assert {key.partition("/")[0] for key in names["info"]} == {"warm_up"}
    assert names["scores"].shape == (8, 1) and names["distance"] > 0
    assert names["augmented"].shape == names["images"].shape == (8, 1, 16, 16)


def check_data(names):
    assert names["real"].shape == (64, 1, 8, 8)
    assert names["inputs"].shape == names["targets"].shape == (4, 1, 12, 12)
    torch.testing.assert_close(torch.as_tensor(names["rows"]), torch.as_tensor(names["plants"].values[:2]))
    assert len(names["new"]) == 1000
    assert set(names["free"]["plan"]) == {"free"} and set(names["free"]["fee"]) == {0}


def check_training(names):
    assert read_json("runs/digits/summary.json")["step"] == 20
    rows = [json.loads(line) for line in Path("runs/steered/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [10, 20, 30] and all("distance" in row for row in rows)
    assert read_json("runs/steered/changes.jsonl")["step"] == 10
    fg.testing.assert_trees_close(names["restored"], names["state"], rtol=0)


def check_cli(names):
    assert read_json("runs/page/summary.json")["step"] == 10


def check_evaluation(names):
    assert names["result"]["frechet_distance"] > 0 and 0 < names["table_scores"]["columns"] <= 1
    assert names["images"].shape == (16, 1, 8, 8) and names["outputs"].shape == (2, 1, 30, 45)
    assert "val/error" in read_json("runs/slant/summary.json")
    assert list(names["rows"].columns) == ["plan", "fee"]


def check_scaling(names):
    assert names["half_info"]["critic/loss_scale"] == 1024 and names["half_info"]["critic/skipped"] == 0
    assert names["penalty"] > 0 and names["state"].step == 1


def case(page):
    is_slow = page.name in TRACING and page.name != "README.md"
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("page", [case(x) for x in PAGES if code_of(x) and x.name not in IN_LIBRARIES])
def test_the_code_runs_as_a_script(page, traced, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text(code_of(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUNCGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", [str(script), "--steps", "10", "--no-compile"])  # For a page with flags.

    with contextlib.nullcontext() if page.name in TRACING else fg.testing.max_compiles(0):
        names = runpy.run_path(str(script), run_name="__main__")

    for value in names.values():
        if isinstance(value, torch.Tensor | fg.State):
            fg.testing.assert_finite(value)
    if check := globals().get(f"check_{page.stem.lower()}"):
        check(names)
    else:
        assert "assert " in code_of(page), "Check this page's results, in its own code or in a function here."


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links
        if not leads_somewhere(page.parent / path if path else page, anchor)
    ]
    assert broken == []


def test_the_pages_that_the_source_mentions_exist():
    mentions = [
        (source.name, path, anchor)
        for folder in ("funcgan", "examples", "benchmarks")
        for source in (ROOT / folder).rglob("*.py")
        for path, anchor in re.findall(
            r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", source.read_text(encoding="utf-8")
        )
    ]
    assert mentions
    assert [
        (name, path, anchor) for name, path, anchor in mentions if not leads_somewhere(ROOT / path, anchor)
    ] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_row_of_a_table_has_as_many_cells_as_its_heading(page):
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(encoding="utf-8"), re.M):
        widths = {row: len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}
        assert len(set(widths.values())) == 1, widths
