import json

import pytest

from support import CASES, cli

FOLDER = CASES / "checkpoints"
ALL = json.loads((FOLDER / "expected.json").read_text())["cases"]
STATUSES = {"match": 0, "mismatch": 1, "unhealthy": 1, "invalid": 2, "incomplete": 3}


def assert_holds(found, expected):
    """Every expected fact is there; the report may have more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
            assert key not in ("tables", "slots") or found[key].keys() == value.keys()
    else:
        assert found == (pytest.approx(expected, rel=1e-6) if isinstance(expected, float) else expected)


def assert_report(outcome, expected):
    report, expected = outcome.json, dict(expected)
    assert outcome.status == STATUSES[expected["verdict"]]
    problems = [{key: value for key, value in problem.items() if key != "message"} for problem in report["problems"]]
    assert sorted(map(sorted, map(dict.items, problems))) == sorted(
        map(sorted, map(dict.items, expected.pop("problems", [])))
    )
    if "abs_diff" in expected:
        assert_holds(report["losses"]["loss"]["max_abs_diff"], expected.pop("abs_diff"))
    assert_holds(report, expected)


def settings(case):
    return [f"step={case['step']}", f"parts=[{case['part']}]", f"rank={case.get('rank', 'null')}"]


@pytest.mark.parametrize("case", ALL, ids=[case["name"] for case in ALL])
def test_diff_gives_the_cases_verdict_and_facts(case, monkeypatch):
    monkeypatch.chdir(FOLDER)
    words = ["diff", case["test"], case["golden"], *settings(case)]
    assert_report(cli(*words, "--json"), case["expected"])
    assert cli(*words).out.startswith(case["expected"]["verdict"].upper())
    for other in case.get("with_options", []):
        assert (
            cli(*words, *(f"{key}={value}" for key, value in other["options"].items())).status
            == STATUSES[other["verdict"]]
        )


@pytest.mark.parametrize("name", ["identical", "two_slots_differ", "duplicate_key", "truncated_data", "dense_value"])
def test_the_flow_gives_the_same_and_fails_unless_they_match(name, prefect):
    (case,) = (case for case in ALL if case["name"] == name)
    sides = [f"{side}={FOLDER / case[side]}" for side in ("test", "golden")]
    outcome = cli("checkpoint", *sides, *settings(case), "output=out", "ready=now", "--json")
    assert_report(outcome, case["expected"])
    assert prefect.last_run()["state_type"] == ("COMPLETED" if name == "identical" else "FAILED")
    with open("out/checkpoint.manifest.json") as manifest:
        assert json.load(manifest) == outcome.json
