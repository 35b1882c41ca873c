"""Promises 1, 3 and 4 when storage fails, or someone else writes to it."""

import functools
import json
import shutil
import subprocess

import pytest

from support import TALLY, cli, settle
from support.mortal import Run, Trap, fill_the_disk, write_files
from support.s3_server import MISHAPS
from support.scenes import read_tree


def assert_refused(run, status, words):
    assert (run.status, words in run.report["error"], "Traceback" in run.outcome.err) == (status, True, False), (
        run.outcome.err
    )


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("no disk can be mounted")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.quick("tasklogs small", on=["small"])
def test_a_disk_that_fills_up_or_is_read_only(scene, small_disk, some):
    needed_bytes = sum(len(data) for path, data in scene.new.items() if scene.old.get(path) != data)
    for free_bytes in [0, *some(range(4096, needed_bytes + 8192, 4096), quick=1, long=3)]:
        scene.restore(scene.old)
        (ballast := small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))
        if (run := scene.run()).status or not free_bytes:
            assert_refused(run, 3, "is full")
        ballast.unlink()
        scene.assert_honest()
        scene.assert_recovers()
        TALLY["full disks"] += bool(run.status)
    scene.restore(scene.old)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert_refused(scene.run(), 2, "Read-only file system")
    assert read_tree(scene.out) == scene.old


@pytest.mark.quick("records local", on=["local"])
def test_a_write_that_fails_while_publishing(scene, some):
    for step in some(scene.publishing_steps()[:5], quick=1, long=2):
        scene.restore(scene.old)
        assert_refused(scene.run(Trap(step, fill_the_disk)), 3, "is full")
        scene.assert_honest()
        scene.assert_recovers()
        TALLY["failed writes"] += 1


HARMS = {
    "flipped": lambda data: (
        data[: len(data) // 2] + bytes(byte ^ 1 for byte in data[len(data) // 2 :][:1]) + data[len(data) // 2 + 1 :]
    ),
    "cut": lambda data: data[: len(data) // 2],
    "other JSON": lambda _: b"[[7]]",
    "deleted": lambda _: None,
}


@pytest.mark.quick("tokenize local", "serving local", on=["local"])
def test_damaged_or_deleted_work_files(scene, some, rng):
    # The packing of parts is an input of the next run, which without it gives the same documents in other parts.
    hidden = sorted(path for path in scene.old if ".feedmill/" in path and "packing" not in path)
    for harm in some(HARMS.values(), quick=2):
        for harmed in (hidden, rng.sample(hidden, len(hidden) // 3)):
            tree = scene.old | {path: harm(scene.old[path]) for path in harmed}
            scene.restore({path: data for path, data in tree.items() if data is not None})
            scene.assert_recovers(may_rebuild=True)
            TALLY["damaged work files"] += len(harmed)


@pytest.mark.quick("tokenize local", "checkpoint local")
def test_an_input_that_changes_during_the_run_fails_it(scene, some):
    changed = {uri: data[:-1] for uri, data in scene.new_input.items() if scene.old_input.get(uri) != data}
    scene.restore(scene.old)
    run = scene.run(Trap(0, functools.partial(write_files, changed)))
    assert run.status == 3, run.outcome.err
    if scene.name != "checkpoint":  # it publishes the verdict "incomplete"
        assert_refused(run, 3, "changed")
        scene.assert_honest()
    write_files({uri: scene.new_input[uri] for uri in changed}), settle()
    scene.assert_recovers(may_rebuild=True)
    TALLY["inputs changed during a run"] += 1


@pytest.mark.quick("records local", "tokenize s3")
def test_of_two_runs_on_one_output_one_is_refused_or_comes_second(scene):
    scene.restore(scene.old)
    runs = [run.wait() for run in [Run(scene.words, name=name) for name in "ab"]]
    assert 0 in [run.status for run in runs]
    for run in (run for run in runs if run.status):
        assert_refused(run, 3, "another run is writing here")
    scene.assert_honest()
    scene.assert_recovers()
    TALLY["pairs of runs on one output"] += 1


@pytest.mark.quick("tokenize s3", "tasklogs s3", on=["s3"])
def test_s3_errors_stalls_and_cut_transfers_are_retried(scene, s3, some, rng):
    for _ in some(range(2), quick=1):
        scene.restore(scene.old), s3.reset()
        s3.mishaps |= zip(rng.sample(range(1, 20 + len(scene.undisturbed.steps)), len(MISHAPS)), MISHAPS, strict=True)
        scene.run_well()
        assert not s3.mishaps
        s3.reset(), scene.assert_honest(), scene.assert_recovers()
        TALLY["spoiled S3 requests"] += len(MISHAPS)


@pytest.mark.quick("merge s3", on=["s3"])
def test_an_upload_that_is_completed_though_the_answer_is_lost(scene, s3):
    scene.restore(scene.old)
    s3.fail("POST", "uploadId=", "lost answer", times=1)
    scene.run_well()
    assert not s3.faults[0].times
    s3.reset(), scene.assert_honest(), scene.assert_recovers()


@pytest.mark.quick("records s3", on=["s3"])
def test_a_lasting_outage_means_try_again(scene, s3):
    scene.restore(scene.old)
    s3.fail("PUT", "manifest.json", 503)
    assert_refused(scene.run(), 3, "storage is unreachable")
    s3.reset(), scene.assert_honest(), scene.assert_recovers()
    TALLY["S3 outages"] += 1


@pytest.mark.quick("tokenize s3", on=["s3"])
def test_a_process_that_lives_on_sees_what_another_client_writes(scene, s3):
    scene.restore(scene.old)
    assert cli(*scene.words).status == 0
    for uri in scene.new_input:
        bucket, key = uri.removeprefix("s3://").split("/", 1)
        s3.client.delete_object(Bucket=bucket, Key=key)
        if uri in scene.old_input:
            s3.client.put_object(Bucket=bucket, Key=key, Body=scene.old_input[uri])
    (manifest,) = (json.loads(data) for path, data in scene.old.items() if path.endswith("manifest.json"))
    assert cli(*scene.words, "--json").json["inputs"] == manifest["inputs"]
