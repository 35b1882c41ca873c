"""What each released format version stored, which every later release must open. The samples never change."""

import json
import shutil
from pathlib import Path

import pytest

from feedmill.core import storage
from feedmill.core.errors import InputError
from feedmill.core.publish.latest import follow_latest
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.publisher import Publisher
from feedmill.core.report.manifest import FORMAT_VERSION
from feedmill.core.work.receipts import Stage
from feedmill.records import load_feature_map
from support import CASES, cli
from support.records import ids, records, table

VERSIONS = range(1, FORMAT_VERSION + 1)
JOBS = ("tokenize", "parts", "merge", "records", "checkpoint", "tasklogs", "serving")


@pytest.fixture(params=VERSIONS)
def stored(request):
    return Path(shutil.copytree(CASES / "stored" / f"v{request.param}", "stored")).absolute()


@pytest.mark.parametrize("job", JOBS)
def test_a_manifest_and_its_files(stored, job):
    # The samples have been moved, and a blend's paths are absolute.
    problems = cli("verify", stored / job, "--json").json["problems"]
    assert [text.startswith("The blend in") for text in problems] == [True, True] * (job == "parts")
    assert cli("inspect", stored / job, "--samples", 0).status == 0


def test_a_feature_map_keeps_its_ids_when_it_is_extended(stored):
    assert ids("city", stored / "records") == {"b": 1, "a": 2}
    table("train.csv", "city,clicked", "c,0", "a,1")
    records({"city": "categorical", "clicked": "label"}, output=stored / "records")
    assert ids("city", stored / "records") == {"b": 1, "a": 2, "c": 3}


def test_a_receipt_and_its_work_files(stored):
    stage = Stage(folder=f"{stored}/receipts", recipe={})
    (receipt,) = map(stage.find, stage.stored_keys())
    assert (receipt.tally.rows.written, stage.read_bytes(receipt, "text_document.bin")) == (1, b"\x40\0\x41\0")


def test_an_open_journal_is_finished(stored):
    assert cli("verify", stored / "journal").status == 1
    Publisher(Output.at_prefix(f"{stored}/journal/c"), "merge").release()
    assert cli("verify", stored / "journal").status == 0


def test_latest(stored):
    assert follow_latest(f"{stored}/latest") == f"{stored}/records"


def find_receipts(path):
    return Stage(folder=storage.parent(path), recipe={}).find(Path(path).stem)


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("merge/c.manifest.json", lambda path: Output.at_prefix(path.removesuffix(".manifest.json")).read_manifest()),
        (
            "journal/c.journal.json",
            lambda path: Publisher(Output.at_prefix(path.removesuffix(".journal.json")), "merge"),
        ),
        ("receipts/*.json", find_receipts),
        ("latest", follow_latest),
    ],
)
def test_a_later_version_is_refused_by_name(stored, pattern, read):
    (path,) = stored.glob(pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=f"{path.name} has format version 99"):
        read(str(path))


def test_a_later_feature_map_is_refused_by_name(stored):
    feature_map = load_feature_map(str(stored / "records"))
    later = type(feature_map)(feature_map.layout.model_copy(update={"format_version": 99}), feature_map.entries)
    Path("later.parquet").write_bytes(later.to_bytes())
    with pytest.raises(InputError, match=r"later\.parquet has format version 99"):
        load_feature_map("later.parquet")


def test_a_map_that_differs_from_a_stored_manifests_is_refused(stored):
    table("train.csv", "city,clicked", "c,0")
    records({"city": "categorical", "clicked": "label"})
    shutil.copy("out/feature_map.parquet", stored / "records")
    with pytest.raises(InputError, match=r"has 1 value .* records a version with 2 values"):
        records(recipe="recipe.yaml", output=stored / "records")
