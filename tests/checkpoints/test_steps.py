"""What a report over several steps leads with, and the names behind keys."""

import re
from pathlib import Path

import numpy as np
import pytest

from feedmill.checkpoints.report import VerdictError
from support import cli
from support.checkpoints import diff, write_table
from support.inline import run_job
from support.records import records, table

ROWS = np.float32([[1, 2], [3, 4], [5, 6]])


def write_steps(side, *steps):
    for step, rows in enumerate(steps, 1):
        write_table(f"{side}/sparse-m-{step}/emb", [7, 8, 9], embedding=rows)


def test_the_first_step_beyond_rounding_leads_and_no_advice_hides_it():
    noisy = np.nextafter(ROWS, np.float32(9))
    write_steps("golden", ROWS, ROWS), write_steps("test", noisy, noisy + np.float32([[0, 0], [0.5, 0], [0, 0]]))
    report = diff()
    assert (report["first_divergence"]["step"], report["first_beyond_rounding"]["step"], report["step"]) == (1, 2, 2)
    assert (report["passing_config"], report["tables"]["emb"]["slots"]["embedding"]["max_abs_at"]["key"]) == (None, "8")
    assert cli("diff", "test", "golden").out.startswith("MISMATCH, first beyond rounding in the tables at step 2")
    assert [point["tables"]["emb"]["max_abs_diff"] for point in report["history"]] == pytest.approx([2**-21, 0.5])
    advice = diff(step=1)["passing_config"]
    assert [step["parts"]["sparse"] for step in diff(**advice)["steps"]] == ["match", "mismatch"]
    with pytest.raises(VerdictError):
        run_job("checkpoint", test="test", golden="golden", output="out", ready="now")
    assert len(re.findall(r'<polyline [^>]*points="\S+ \S+ "', Path("out/report.html").read_text())) == 3


def test_nan_on_both_sides_is_no_rounding():
    write_steps("test", ROWS * np.nan)
    assert (diff(golden="test")["passing_config"], diff(golden="test", equal_nan=True)["verdict"]) == (None, "match")


def test_a_table_of_nans_is_not_called_all_zeros():
    write_steps("test", ROWS, ROWS * np.nan)
    assert (diff(golden=None)["verdict"], diff(golden=None)["warnings"]) == ("unhealthy", [])


def test_infinity_on_both_sides_is_unhealthy_unless_it_is_allowed():
    write_steps("test", ROWS * np.inf)
    outcome = cli("diff", "test", "test")
    assert (outcome.status, outcome.out.split(",")[0]) == (1, "UNHEALTHY")
    assert "6 infinite on both sides" in outcome.out
    assert [diff(golden=side, allow_infinity=True)["verdict"] for side in ("test", None)] == ["match", "healthy"]


@pytest.mark.parametrize("golden", [[], ["test"]])
def test_a_table_that_explodes_is_named_and_one_that_dies_is_unhealthy(golden):
    write_steps("test", ROWS * 0, ROWS, ROWS * 1e20)
    outcome = cli("diff", "test", *golden)
    assert (outcome.status, outcome.out.splitlines()[1]) == (
        0,
        "The rows of table emb are 1e+20 times as large at step 3 as at step 2.",
    )
    write_steps("test", ROWS * 0, ROWS, ROWS * 1e20, ROWS * 0)
    outcome = cli("diff", "test", *golden)
    assert (outcome.status, outcome.out.splitlines()[2]) == (
        1,
        "Table emb is all zeros at step 4, but was not at step 3.",
    )
    assert [diff(golden=None, step=4, previous=step)["verdict"] for step in ("1", "2")] == ["healthy", "unhealthy"]


@pytest.mark.parametrize("layout", ["stacked", "columns"])
def test_a_feature_map_names_keys_and_the_column_that_all_bad_ones_share(layout):
    columns = {"user": "categorical", "city": "categorical"}
    table("train.csv", "user,city", "u1,Lyon", "u2,Oslo"), records(columns, {"layout": layout})
    table("train.csv", "user,city", "u3,Rome"), records(columns, {"layout": layout})
    lyon, rome = (4, 7) if layout == "stacked" else (2, 4)
    write_table("golden/t_city", range(8), embedding=np.ones((8, 1)))
    write_table("test/t_city", range(8), embedding=[[np.nan if key in (lyon, rome) else 1] for key in range(8)])
    for sides in (["test", "golden"], ["test"]):
        printed = cli("diff", *sides, "feature_map=out").out
        assert f"{lyon} (city: 'Lyon'), {rome} (city: 'Rome')\n    all of them belong to city" in printed
    write_table("test/t_city", range(8), embedding=np.full((8, 1), 2))
    slot = diff(feature_map="out", max_keys=1)["tables"]["t_city"]["slots"]["embedding"]
    assert slot["keys_by_column"] == ({"user": 4, "city": 4} if layout == "stacked" else {"city": 5, "": 3})
