"""A program that was written for a release opens that release's table runs, whose encoding was another."""

import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from released import results, tables
from released.tables import TABLES, built, rows_of, trained

import funcgan as fg
from funcgan.errors import FuncganWarning, InputError

STORED = Path(__file__).parent / "01c23a4" / "tables"
OLD = {name: STORED / name / "bare.safetensors" for name in TABLES}


def switching():
    return pytest.warns(FuncganWarning, match="keeps its table as funcgan 0.1.0")


@pytest.mark.parametrize("opening", tables.OPENINGS)
@pytest.mark.parametrize("name", TABLES)
def test_a_stored_state_gives_its_rows_and_trains_on_as_it_did(name, opening, tmp_path):
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    with switching():
        found = tables.opened(name, opening, tmp_path)
    results.assert_same(found, results.read(STORED / "results.json.gz")[f"{name} {opening}"], 1e-3)


def test_the_recipe_gives_records_the_encoding_that_rules_would_and_keeps_no_need_of_their_file(tmp_path):
    tables.with_rules().to_csv(file := tmp_path / "table.csv", index=False)
    records, asked = fg.data.Records(file), fg.data.Records(file, rules=True)
    columns, batches = records.columns, fg.data.Batches(records, 50)
    assert records.describe() == fg.data.LegacyRecords(file).describe() and columns.rules == []
    file.unlink()
    game = fg.recipes.tabular(records, width=2, compile=False)
    assert records.describe() == asked.describe() and "end > start" in columns.rules
    assert batches.describe() == fg.data.Batches(asked, 50).describe()
    assert fg.fit(game, game.init(), batches, steps=1, progress=False).step == 1


@pytest.mark.parametrize("name", TABLES)
def test_each_checkpoint_keeps_its_own_encoding_in_any_order(name, tmp_path):
    records, game = built(TABLES[name]())
    first, new = game.init(), trained(records, game, game.init(), 1)
    rows = {"new": rows_of(records.columns, game, new)}
    fg.save_checkpoint(pickle.loads(pickle.dumps(new)), tmp_path / "new")
    with switching():
        old = fg.load_checkpoint(OLD[name], first)
    rows["old"] = rows_of(records.columns, game, old)
    fg.save_checkpoint(old, tmp_path / "old")
    for which, like, warning in (("new", old, "today's encoding again"), ("old", first, "0.1.0 read")):
        with pytest.warns(FuncganWarning, match=warning):
            state = fg.load_checkpoint(tmp_path / which, like)
        pd.testing.assert_frame_equal(rows_of(records.columns, game, state), rows[which])
    with pytest.warns(FuncganWarning, match="today's encoding again"):
        assert trained(records, game, new, 2).step == 2
    with pytest.raises(InputError, match="Take both nets from one"):
        fg.init_from(game, {"generator": tmp_path / "new", "critic": tmp_path / "old"})


@pytest.mark.parametrize("load", [fg.init_from, lambda game, path: fg.load_checkpoint(path, game.init())])
def test_a_checkpoint_that_does_not_fit_changes_nothing(load):
    records = fg.data.Records(tables.with_rules())
    game = fg.recipes.tabular(records, width=3, compile=False)
    state, description = game.init(), records.describe()
    with pytest.raises(InputError, match="other nets"):
        load(game, OLD["with_rules"])
    assert records.describe() == description
    assert game.step(state, records.batch(range(4)))[0].step == 1


def test_records_that_cannot_switch_are_refused():
    records = fg.data.Records(tables.with_rules(), rules=["end >= start"])
    for own, cause in (
        (records, "cannot change its rules"),
        (pickle.loads(pickle.dumps(records)), "unpickled"),
    ):
        with pytest.raises(InputError, match=cause):
            fg.init_from(fg.recipes.tabular(own, width=2), OLD["with_rules"])


def test_every_game_on_the_table_follows_and_the_source_may_have_changed():
    records, game = built(table := tables.with_rules())
    other, draws = fg.recipes.tabular(records, width=3, compile=False), torch.get_rng_state()
    table["later"] = 1
    with switching():
        fg.init_from(game, OLD["with_rules"])
    assert torch.equal(torch.get_rng_state(), draws)
    assert list(rows_of(records.columns, other, trained(records, other, other.init(), 1))) == list(table)[:-1]


def assert_as_released(rows, key):
    results.assert_same(rows, results.read(STORED / "own_nets.json.gz")[key], 1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("opening", tables.OWN_OPENINGS)
@pytest.mark.parametrize("name", TABLES)
def test_nets_of_the_users_own_give_their_rows_with_no_change_and_no_warning(name, opening, tmp_path):
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    rows = tables.opened_with_own_nets(fg.data.Records(TABLES[name]()), opening, tmp_path)
    assert_as_released(rows, f"{name} {opening}")


@pytest.mark.parametrize("name", TABLES)
def test_nets_of_the_users_own_still_give_their_rows_after_the_records_go_to_the_recipe(name):
    records = fg.data.Records(TABLES[name]())
    own = tables.own_game(records)
    with pytest.warns(FuncganWarning, match="rules=True"):
        game = fg.recipes.tabular(records, width=2, compile=False)
    generator = tables.with_state_dict(own, STORED / name / "own.pt")
    assert_as_released(tables.spelled(records.columns.sample(generator, 20)), f"{name} state_dict")
    assert [trained(records, x, x.init(), 1).step for x in (own, game)] == [1, 1]


@pytest.mark.parametrize("name", TABLES)
def test_rows_that_were_taken_before_the_recipe_keep_their_meaning(name):
    records = fg.data.Records(TABLES[name]())
    rows = records.batch(range(50))
    with pytest.warns(FuncganWarning, match="rules=True"):
        game = fg.recipes.tabular(records, width=2, compile=False)
    assert torch.equal(records.batch(range(50)), rows)
    fg.testing.assert_finite(game.step(game.init(), rows))
    assert records.describe() == fg.data.LegacyRecords(TABLES[name]()).describe()


@pytest.mark.filterwarnings("error")
def test_looking_at_records_or_making_batches_does_not_cost_the_recipe_its_rules():
    records = fg.data.Records(tables.with_rules())
    batches = fg.data.Batches(records, 50)
    assert repr(records) and str(records.columns) and records.describe() and len(records.rows)
    fg.recipes.tabular(records, width=2)
    assert torch.equal(*(next(iter(x)) for x in (batches, fg.data.Batches(records, 50))))
    assert records.describe() == fg.data.Records(tables.with_rules(), rules=True).describe()


@pytest.mark.parametrize("opening", tables.OWN_OPENINGS)
def test_old_weights_for_a_table_that_was_misread_are_refused_and_the_fix_works(opening, tmp_path):
    shutil.copytree(STORED / "misread", tmp_path, dirs_exist_ok=True)
    with pytest.warns(FuncganWarning, match="misread.*LegacyRecords"):
        records = fg.data.Records(tables.misread())
    old = fg.data.LegacyRecords(tables.misread())
    assert records.shape == old.shape
    with pytest.raises((InputError, RuntimeError), match=r"\b6[45]\b"):
        tables.opened_with_own_nets(records, opening, tmp_path)
    assert_as_released(tables.opened_with_own_nets(old, opening, tmp_path), f"misread {opening}")


def test_times_in_a_zone_keep_the_old_encoding_and_days_in_a_zone_do_not():
    table = tables.with_rules()[["start", "room"]]
    table["start"] = table.start.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
    records = fg.data.Records(table)
    assert records.describe() == fg.data.LegacyRecords(table).describe()
    records.find_rules()
    assert records.describe() == fg.data.Records(table, rules=True).describe()
    with pytest.warns(FuncganWarning, match="misread.*LegacyRecords"):
        fg.data.Records(table.assign(start=table.start.dt.normalize()))


def test_a_table_that_only_the_release_accepts_names_the_fix():
    table = pd.DataFrame({"born": [f"{13 + x % 15}/03/{50 + x % 4}" for x in range(40)], "x": [0, 1] * 20})
    with pytest.raises(InputError, match=r"year.*LegacyRecords"):
        fg.data.Records(table)
    assert fg.data.LegacyRecords(table).rows.born.dt.year.min() == 2050


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    "load",
    [
        tables.with_state_dict,
        lambda game, file: game.module(game.init(weights={"generator": torch.load(file)}), "generator"),
        lambda game, file: game.module(fg.init_from(game, file, nets=["generator"]), "generator"),
    ],
)
def test_a_state_dict_of_the_recipe_switches_the_game_however_it_is_loaded(name, load):
    (records, game), file = built(TABLES[name]()), STORED / name / "recipe.pt"
    with switching():
        generator = load(game, file)
    assert_as_released(tables.spelled(records.columns.sample(generator, 20)), f"{name} recipe")
    assert trained(records, game, game.init(weights={"generator": generator}), 1).step == 1


@pytest.mark.parametrize("name", TABLES)
def test_legacy_records_take_a_state_dict_of_the_recipe(name):
    records = fg.data.LegacyRecords(TABLES[name]())
    generator = tables.with_state_dict(fg.recipes.tabular(records, width=2), STORED / name / "recipe.pt")
    assert_as_released(tables.spelled(records.columns.sample(generator, 20)), f"{name} recipe")


def test_a_pickled_generator_holds_no_rows_and_a_resized_one_keeps_its_parameters():
    records, game = built(tables.with_rules())
    generator = game.module(game.init(), "generator")
    parameters, pickled = list(generator.parameters()), pickle.dumps(generator)
    assert b"Records" not in pickled
    pickle.loads(pickled).load_state_dict(generator.state_dict())
    with switching():
        generator.load_state_dict(torch.load(STORED / "with_rules" / "recipe.pt"))
    assert all(new is old for new, old in zip(generator.parameters(), parameters, strict=True))
    assert generator.latent_size == records.columns.latent_size


def test_a_generator_of_one_encoding_cannot_make_rows_in_the_other_though_the_widths_match():
    table = tables.of_equal_width()
    old, (new, game) = fg.data.Records(table), built(table)
    assert old.shape == new.shape
    with pytest.raises(InputError, match="LegacyRecords"):
        new.columns.sample(tables.with_state_dict(tables.own_game(old), STORED / "of_equal_width/own.pt"), 5)
    with pytest.raises(InputError, match="rules=True"):
        old.columns.sample(game.module(game.init(), "generator"), 5)


def test_old_weights_still_fit_a_table_whose_two_encodings_are_equal():
    table = tables.of_equal_width()[["rent"]]
    old, new = fg.data.LegacyRecords(table), fg.data.Records(table, rules=True)
    game = tables.own_game(old)
    generator = game.module(game.init(), "generator")
    pd.testing.assert_frame_equal(new.columns.sample(generator, 20), old.columns.sample(generator, 20))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This run keeps its table")
def test_the_command_starts_from_a_stored_run_and_then_resumes_and_scores(tmp_path):
    release, out = STORED.parent, str(tmp_path)
    start = ["--data", str(release / "data" / "orders.csv"), "--init-from", str(release / "runs" / "tabular")]
    fg.cli.main(["train", "tabular", *start, "--width", "4", "--no-compile", "--steps", "1", "--out", out])
    fg.cli.main(["train", "tabular", "--steps", "2", "--out", out])
    fg.cli.main(["evaluate", out, "--count", "20"])
    assert '"held-out rows"' in (tmp_path / "evaluation.json").read_text()
