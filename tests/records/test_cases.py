import hashlib
import json
import lzma
import re
import runpy
from pathlib import Path

import pytest

from feedmill.records import load_feature_map
from support import CASES, PROJECT, SHARED, cli
from support.records import parse, record_files

CENSUS = SHARED / "records/census"
SETTINGS = {
    "census_small": ["recipe=census", "train=train.csv", "test=test.csv"],
    "census_numbers": ["recipe=census", "train=train.csv", "test=test.csv"],
    "criteo_dlrm": ["recipe=criteo-dlrm", "train=train", "test=test", "rows_per_record=4", "rows_per_file=10"],
    "criteo_widedeep": ["recipe=criteo-widedeep", "train=train.txt"],
}
MISSING_AS = {"criteo_dlrm": "40000000", "criteo_widedeep": "-1"}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def assert_as_expected(case, output, report):
    expected, files = json.loads((case / "expected.json").read_text()), record_files(output)
    for split in {"train", "test"} & set(expected):
        digests = [sha256(data) for path, data in files.items() if path.startswith(split)]
        assert digests == [file["sorted_key_sha256"] for file in expected[split]["files"].values()]
    assert report["rows"]["dropped"].get("left_over", 0) == sum(
        expected.get(s, {}).get("rows_dropped", 0) for s in ("train", "test")
    )
    if "slot_sizes" in expected:
        slots = report["feature_map"]["slots"]
        assert [(slot["offset"], slot["size"]) for slot in slots] == list(
            zip(expected["offsets"], expected["slot_sizes"], strict=True)
        )
        assert [Path(path).name for path in files] == [*expected["train"]["files"], *expected["test"]["files"]]
    feature_map = load_feature_map(str(output))
    for column, values in json.loads((case / "feature_map.json").read_text()).items():
        slot = feature_map.layout.slots[column]
        if isinstance(values, dict):
            assert slot.edges[-1] == values["max"]
        else:
            ours = [feature_map.value_of(slot.offset + local) for local in range(slot.values)]
            assert [value or MISSING_AS[case.name] for _, value in ours] == list(map(str, values))
    return expected


@pytest.mark.parametrize("more", [["workers=1"], ["workers=2", "subset_mb=0.001"]], ids=" ".join)
@pytest.mark.parametrize("name", SETTINGS)
def test_case_gives_the_originals_records_and_map(name, more, prefect, tmp_path, monkeypatch):
    monkeypatch.chdir(case := CASES / "records" / name)
    outcome = cli("records", *SETTINGS[name], f"output={tmp_path}", *more, "--json")
    assert outcome.status == 0, outcome.err
    expected = assert_as_expected(case, tmp_path, outcome.json)
    for split in {"train", "test"} & set(expected):
        for feature, values in parse(sorted((tmp_path / split).iterdir())).items():
            assert sha256(values.tobytes()) == expected[split][f"{feature.removesuffix('_feature')}_sha256"]


@pytest.mark.skipif(not CENSUS.exists(), reason="the real census data is not part of the repository")
def test_the_real_census_data_through_the_scripts_own_flags(prefect):
    for file in CENSUS.glob("*.xz"):
        Path(file.stem).write_bytes(lzma.decompress(file.read_bytes()))
    flags = [
        "--train_data_path",
        "census-income.data",
        "--test_data_path",
        "census-income.test",
        "--output_path",
        "out",
    ]
    report = cli("records", *flags, "--json").json
    assert report["rows"] == {"read": 299_285, "written": 299_285, "dropped": {}}
    assert_as_expected(CENSUS, "out", report)


def test_the_examples_train_a_model(prefect, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(PROJECT)
    assert cli("records", "examples/clicks/config.yaml", f"output={tmp_path}").status == 0
    monkeypatch.setattr("sys.argv", ["train.py", str(tmp_path)])
    runpy.run_path("examples/train_keras.py", run_name="__main__")
    assert re.search(r"clicked: AUC [01]\.\d{3}", capsys.readouterr().out)


@pytest.mark.slow
def test_a_ranker_gains_a_column_and_outlasts_a_broken_night(prefect, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["three_nights.py", "ranker"])
    runpy.run_path(str(PROJECT / "examples/ranker/three_nights.py"), run_name="__main__")
    first, second, third, served = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"2026-03-01: AUC 0\.[89]\d+ from history, item, price", first)
    assert re.fullmatch(r"2026-03-02: AUC 0\.[89]\d+ from history, item, position, price", second)
    assert third == "2026-03-03: stopped with status 1; latest is 2026-03-02"
    familiar, other = map(float, re.findall(r"0\.\d+", served))
    assert familiar > 0.6 > 0.3 > other
