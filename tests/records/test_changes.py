"""A recipe or a table that changes between runs."""

import json
import random
from functools import partialmethod
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core.errors import ConfigError, InputError
from feedmill.records import load_feature_map
from feedmill.records.layout import OF_RECIPE, Layout
from support import cli
from support.files import put
from support.records import ids, read, record_files, records, table

COLUMNS = {"user": "categorical", "item": "categorical", "price": "dense", "age": "dense", "click": "label"}
BRANDS = {"brand": "categorical", "click": "label"}


@pytest.fixture
def monday():
    table("train.csv", "user,item,price,age,click,cost", "u1,a,9.5,30,1,2", "u2,b,120,41,0,3")
    return records(COLUMNS)


@pytest.mark.parametrize("settings", [{}, {"map_mode": "frozen", "feature_map": "out", "output": "other"}])
def test_the_order_of_columns_follows_the_map(monday, settings):
    before, report = record_files(), records(dict(sorted(COLUMNS.items())), **settings)
    assert (record_files(settings.get("output", "out")), report.features) == (before, monday.features)
    records({"cost": "dense"} | COLUMNS, **settings)
    assert read("dense_feature", folder=settings.get("output", "out")) == [[9.5, 30, 2], [120, 41, 3]]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("price", {"price": {"role": "dense", "log": True}}),
        ("age", {"age": {"role": "dense", "fill": 18}}),
        ("click", {"click": {"role": "label", "values": {"0": 1, "1": 0}}}),
        ("click", {"click": {"role": "label", "values": {"0.0": 1, "1.0": 0}}}),
        ("cost", {"price": "ignored", "cost": "dense"}),
    ],
)
def test_another_meaning_is_refused_until_it_is_accepted(monday, name, change):
    before = record_files(), ids("user")
    with pytest.raises(ConfigError, match=f'Column "{name}" has .* misread'):
        records(COLUMNS | change, map_mode="frozen")
    assert record_files() == before[0]
    records(COLUMNS | change, accept_drift=name), records(COLUMNS | change)
    assert ids("user") == before[1]


def test_id_of_takes_raw_cells():
    columns = {
        "zip": {"role": "categorical", "key": "integer"},
        "city": "categorical",
        "ad": {"role": "categorical", "key": "hex"},
        "age": {"role": "dense", "buckets": [18], "shift": 1},
        "tag": {"role": "multi", "length": 1},
    }
    rows = [["02134", " Lyon ", "05db9164", "17", "a"], ["75001", "NA", "68FD1E64", "3", "NA"]]
    table("train.csv", *map(",".join, [columns, *rows])), records(columns, {"missing": ["NA"]})
    feature_map = load_feature_map("out")
    assert [list(map(feature_map.id_of, columns, row)) for row in rows] == read()
    assert [feature_map.id_of(*each) for each in [("zip", 2134.0), ("city", None), ("ad", "no hex")]] == [1, 5, None]
    assert feature_map.value_of("4") == ("city", "Lyon")


@pytest.mark.parametrize("spellings", [("", ".0"), (".0", "")])
def test_ids_that_turn_into_floats_are_refused_with_a_way_on_that_keeps_them(spellings):
    first, second = (
        table(f"{at}.csv", "brand,click", f"10{2 - at}{end},1", f"10{1 + at}{end},0")
        for at, end in enumerate(spellings)
    )
    records(BRANDS, train=first)
    for settings in (
        {"train": second},
        {"train": second, "map_mode": "frozen"},
        {"train": [first, second], "output": "new"},
    ):
        with pytest.raises(InputError, match=r"both 10\d and 10\d\.0.*key: integer"):
            records(BRANDS, **settings)
    for _ in range(2):
        report = records(BRANDS | {"brand": {"role": "categorical", "key": "integer"}}, train=second)
        assert (read(), report.feature_map.new_ids) == ([[2], [1]], 0)
    with pytest.raises(ConfigError, match="another recipe"):
        records(BRANDS, train=first)


def test_values_that_only_look_like_twins_are_accepted_once():
    table("train.csv", "brand,click", "1,1", "1.0,0"), records(BRANDS, accept_drift="brand"), records(BRANDS)
    assert read() == [[1], [2]]
    with pytest.raises(ConfigError, match="another recipe"):
        records(BRANDS | {"brand": {"role": "categorical", "key": "integer"}})


def test_a_label_may_be_any_int64():
    numbers = [10**18 + 1, 2**63 - 1, -(2**63), 0]
    table("train.csv", "id", *numbers, 2**63, -(2**63) - 1, "+7.0")
    assert records({"id": "label"}, max_malformed=2).rows.dropped == {"malformed": 2}
    assert read("label") == [[number] for number in [*numbers, 7]]


@pytest.mark.parametrize("column", [{"role": "dense"}, {"role": "label", "type": "float32"}])
def test_whole_numbers_that_float32_would_merge_are_refused(column):
    files = [table(f"{number}.csv", "user", number) for number in (20000003, 30000000, 20000005)]
    records({"user": column}, train=files[:2])
    for train in (files, table("one.csv", "user", *range(10**8, 10**10, 10**8), 20000003, 20000005)):
        with pytest.raises(InputError, match="20000003 and 20000005, which float32 stores as one"):
            records({"user": column}, train=train)
    assert records({"user": column | {"may_round": True}}, train=files).rows.written == 3


def roles_in(draft):
    return dict(line.split("  #")[0].strip().split(": ", 1) for line in draft.split("columns:\n")[1].splitlines())


def test_a_draft_gives_no_ids_to_times_or_free_text_that_seldom_repeat():
    rows = [f"2026-03-01 03:{n % 60:02}:{n % 59:02},{1772335823 + 7 * n},Thing {n},u{n},{n % 2}" for n in range(200)]
    roles = roles_in(cli("recipe", table("a.csv", "when,seen,title,user,label", *rows, *rows[:3])).out)
    assert roles == {"when": "ignored", "seen": "ignored", "title": "ignored", "user": "categorical", "label": "label"}


def test_a_draft_takes_no_ids_for_amounts_and_marks_its_doubts():
    columns = {"userid": [3, 4], "brand": [339907, 158849], "categorical_1": [7, 4], "x": [20000003, 20000004]}
    columns |= {"timestamp": [1772323201, 1772323230], "vector": [[0.5, 1], [2, 0.25]], "age": [30, 41], "clk": [0, 1]}
    pq.write_table(pa.table(columns), "t.parquet")
    draft = cli("recipe", "t.parquet").out
    assert list(roles_in(draft).values()) == ["{role: categorical, key: integer}"] * 4 + [
        "ignored",
        "{role: dense, length: 2}",
        "dense",
        "label",
    ]
    assert draft.split("columns:")[1].count("check this") == 4
    roles = roles_in(cli("recipe", table("bare.csv", "u1,1,17", "u2,0,23", "u3,0,17")).out)
    assert [name for name, role in roles.items() if "label" in role] == ["column_2"]


GATED = {
    "date": "categorical",
    "day": "dense",
    "visit": "categorical",
    "item": "categorical",
    "price": "dense",
    "click": "label",
}


def put_night(day, count=40, seed=0, **cells):
    rng = random.Random(day * 1000 + seed)
    rows = [
        {"date": f"03-{day}", "day": day % 31 + 1, "visit": f"{day}-{at}", "item": f"i{rng.randrange(6)}"}
        | {"price": round(rng.lognormvariate(2, 1), 2), "click": at % 2}
        for at in range(count)
    ]
    rows = [row | {name: make(row[name]) for name, make in cells.items()} for row in rows]
    return table(f"logs/{day}.csv", ",".join(GATED), *(",".join(map(str, row.values())) for row in rows))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("item", lambda _: "", "is filled in 0% of rows, down from 100%"),
        ("price", lambda _: "", "is filled in 0%"),
        ("click", lambda _: 0, "is always 0"),
        ("item", str.upper, "has known values in 0%"),
        ("price", lambda price: price * 100, "is typically"),
        ("price", lambda price: price / 100, "is typically"),
    ],
)
def test_a_broken_night_among_good_ones_is_stopped_before_the_map_grows(name, make, message):
    for day in (1, 2):
        put_night(day), records(GATED, train="logs")
    before = Path("out/feature_map.parquet").read_bytes(), record_files()
    put_night(3, **{name: make})
    for _ in range(2):
        with pytest.raises(InputError, match=rf'3\.csv: column "{name}" {message}'):
            records(GATED, train="logs")
    assert (Path("out/feature_map.parquet").read_bytes(), record_files()) == before
    assert records(GATED, train="logs", accept_drift=name).rows.written == 120


def test_dates_corrected_files_rare_labels_and_tiny_nights_pass():
    for day, seed in [(28, 0), (28, 1), (29, 0), (29, 1), (30, 0), (28, 2), (31, 0)]:
        records(GATED, train=put_night(day, seed=seed), map_history="history", output=f"out{day}")
    records(GATED, train=put_night(1, 19, price=lambda _: "", click=lambda _: 0), map_history="history")
    records(
        GATED,
        train=table("rare.csv", ",".join(GATED), *(f"d,1,v,i,1,{int(at < 2)}" for at in range(99))),
        output="rare",
    )
    assert (
        records(GATED, train=table("none.csv", ",".join(GATED), *["d,1,v,i,1,0"] * 99), output="rare").rows.written
        == 99
    )


def test_lesser_shifts_are_ranked_and_fail_only_on_a_limit():
    for day in (1, 2):
        put_night(day, 400), records(GATED, train="logs", max_shift=0.15)
    put_night(3, 400, price=lambda price: price * 5, item=lambda item: item.replace("i1", "i0"))
    with pytest.raises(InputError, match=r'column "price" has shifted by 0\.[34]\d*, past max_shift \(median') as error:
        records(GATED, train="logs", max_shift={"price": 0.1})
    assert (error.value.exit_status, "item" in str(error.value)) == (1, False)
    for _ in range(2):
        report = records(GATED, train="logs")
        assert [shift.column for shift in report.shifts] == ["price", "item"]
    assert report.shifts[1].size == pytest.approx(1 / 6, abs=0.05)
    stored = json.loads(Path("out/records.manifest.json").read_text())["columns"]
    assert (stored["click"]["top_values"], stored["visit"]["known_share"]) == ({"0": 0.5, "1": 0.5}, 0)
    assert stored["item"]["top_values"]["i0"] == pytest.approx(1 / 3, abs=0.07)
    assert (stored["price"]["missing_share"], list(stored["price"]["histogram"].values())) == (0, [0.1] * 10)
    assert "Shifts since the last good run" in Path("out/report.html").read_text()


def test_a_plan_keeps_its_good_night(prefect):
    put("recipe.yaml", b"columns: {item: categorical, price: dense, click: label}")
    put(
        "plan.yaml",
        b"output: nights\nkeep: 1\njobs: {c: {job: records, config: {recipe: recipe.yaml, train: '{date}.csv'}}}",
    )
    table("2026-03-01.csv", "item,price,click", *(f"i{at % 7},{at}.5,{at % 2}" for at in range(30)))
    table("2026-03-02.csv", "item,price,click", *[",,0"] * 30)
    assert [cli("nightly", "plan.yaml", "--date", f"2026-03-0{day}").status for day in (1, 2)] == [0, 1]
    assert len(read(folder="nights/c/2026-03-01")) == 30
    assert load_feature_map("nights/c/latest").id_of("item", None) == 0


def test_a_day_of_the_month_may_turn_over_within_a_file():
    for days in ([30] * 90 + [31] * 10, [31] * 10 + [1] * 90):
        assert records({"day": "dense"}, train=table(f"{days[0]}.csv", "day", *days)).rows.written == 100


def test_a_column_that_returns_gets_its_old_place(monday):
    records(COLUMNS | {"price": "ignored"})
    assert records(COLUMNS).features == monday.features


def test_a_map_without_an_order_takes_that_of_its_records(monday, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Layout, "model_dump_json", partialmethod(Layout.model_dump_json, exclude=set(OF_RECIPE)))
        records(COLUMNS, output="bare")
    assert not load_feature_map("bare").layout.features
    for settings in ({"feature_map": "bare", "output": "other"}, {"output": "bare"}, {"output": "bare"}):
        assert records(dict(sorted(COLUMNS.items())), **settings).features == monday.features


def test_lengths_that_trade_places_and_a_lost_marker_are_refused():
    def lists(*lengths):
        return {name: {"role": "multi", "length": length} for name, length in zip("ab", lengths, strict=True)}

    table("train.csv", "a,b", "x|y,NA"), records(lists(2, 3), {"missing": ["NA"]})
    with pytest.raises(ConfigError, match="another place"):
        records(lists(3, 2), {"missing": ["NA"]})
    with pytest.raises(ConfigError, match="other missing markers"):
        records(lists(2, 3))


def test_integer_keys_move_no_marker_and_no_hashed_value():
    column = {"role": "categorical", "missing": ["-1"]}
    records({"u": column}, train=table("a.csv", "u", 1, -1))
    records({"u": column | {"key": "integer"}}, train=table("b.csv", "u", 1.0, -1.0))
    assert read() == [[1], [2]]
    column, settings = {"role": "categorical", "hash_buckets": 50, "min_count": 2}, {"output": "hashed"}
    table("train.csv", "u", 1.0, 1.0, 7.0), records({"u": column}, **settings)
    with pytest.raises(ConfigError, match="another recipe"):
        records({"u": column | {"key": "integer"}}, **settings)


def test_id_of_takes_decimal_commas_and_huge_numbers():
    table("train.csv", "a;u", f"7,5;{2**63 + 5}")
    records({"a": {"role": "dense", "buckets": [7.2]}, "u": "categorical"}, {"decimal": ","})
    found = [load_feature_map("out").id_of(*each) for each in [("a", "7,5"), ("a", 7.5), ("u", 2**63 + 5)]]
    assert (found, read()) == ([1, 1, 3], [[1, 3]])
