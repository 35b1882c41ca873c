import itertools
import time

import pytest

from feedmill.core import storage
from feedmill.core.errors import NotReadyError
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.publisher import Publisher
from feedmill.core.report.manifest import DamagedRecordError, Report, Rows, SubsetCounts
from feedmill.core.settings import RunSettings
from feedmill.core.storage import locks
from feedmill.corpus.megatron.names import DatasetsOutput

OLD = {"c_a.bin": b"old", "c_a.idx": b"old", "c_gone.bin": b"old", "c_gone.idx": b"old"}
NEW = {"c_a.bin": b"new", "c_a.idx": b"new", "c_b.bin": b"", "c_b.idx": b"new"}


class Killed(BaseException):
    pass


def publish(root, files):
    def write(staging):
        for path, data in files.items():
            with staging.create(path) as writer:
                writer.write(data)

    known = {
        "rows": Rows(),
        "warnings": [],
        "inputs": [],
        "key": str(files),
        "subsets": SubsetCounts(total=0, reused=0),
    }
    with Publisher(DatasetsOutput.at_prefix(f"{root}/c"), "test") as publisher:
        return publisher.publish(Report, RunSettings(force=True), known, write)


def visible(root):
    files = storage.list_folder(root).files
    return {storage.name(file.uri): storage.read_bytes(file.uri) for file in files if not file.uri.endswith(".json")}


def kill_at(patch, step):
    """From the given change to storage on, nothing more happens: not even the clean-up."""
    steps = itertools.count()

    def mortal(action):
        def act(*arguments):
            if not str(arguments[0]).endswith("/lock") and next(steps) >= step:
                raise Killed
            return action(*arguments)

        return act

    for owner, name in [
        (storage, "commit"),
        (storage, "remove"),
        (storage.Writer, "finish"),
        (storage.Writer, "abort"),
    ]:
        patch.setattr(owner, name, mortal(getattr(owner, name)))


@pytest.mark.slow
def test_a_kill_at_any_step_never_mixes_runs_and_the_next_run_recovers(root, monkeypatch):
    for step in itertools.count():
        publish(root, OLD)
        with monkeypatch.context() as patch:
            kill_at(patch, step)
            try:
                publish(root, NEW)
                break
            except Killed:
                pass
        seen = visible(root)
        assert seen.items() <= OLD.items() or seen.items() <= NEW.items()
        assert all(name.replace(".idx", ".bin") in seen for name in seen)
        if manifest := Output.at_prefix(f"{root}/c").read_manifest():
            assert not any(file.problem(root) for file in manifest.outputs)
        Publisher(Output.at_prefix(f"{root}/c"), "test").release()
        assert visible(root) in (OLD, NEW)
        assert storage.list_folder(Output.at_prefix(f"{root}/c").staging_folder).files == []
    assert step > 15
    assert visible(root) == NEW


def test_uploads_of_a_killed_run_are_abandoned(s3, bucket, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        kill_at(patch, 2)
        publish(bucket, NEW)
    assert s3.open_uploads(bucket)
    publish(bucket, NEW)
    assert s3.open_uploads(bucket) == []


def test_only_our_own_files_are_removed(root):
    storage.write_bytes(f"{root}/c_theirs.bin", b"theirs")
    publish(root, OLD)
    report = publish(root, NEW)
    assert visible(root) == NEW | {"c_theirs.bin": b"theirs"}
    assert "Removed c_gone.bin, c_gone.idx" in report.warnings[0]


def test_folders_that_held_only_old_files_go_with_them(tmp_path):
    publish(str(tmp_path), {"a/b/old": b"", "c/d/old": b""})
    (tmp_path / "c/theirs").touch()
    publish(str(tmp_path), NEW)
    assert [path.name for path in tmp_path.glob("[a-c]")] == ["c"]


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    publish(f"{tmp_path}/out", OLD)
    manifest = tmp_path / "out/c.manifest.json"
    manifest.write_text(manifest.read_text().replace("c_gone.bin", "../precious"))
    (tmp_path / "precious").touch()
    with pytest.raises(DamagedRecordError, match="is damaged"):
        publish(f"{tmp_path}/out", NEW)
    assert (tmp_path / "precious").exists()


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)


def test_a_second_live_run_is_refused(root, short_lease):
    with Publisher(Output.at_prefix(f"{root}/c"), "test"), pytest.raises(NotReadyError, match="another run is writing"):
        publish(root, NEW)
    publish(root, NEW)


def test_a_lease_lasts_while_its_holder_lives_and_expires_after(bucket, short_lease, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(locks.Lease, "_keep_alive", lambda self: None)
        stalled = locks.acquire(f"{bucket}/lock", "out")
    heir = locks.acquire(f"{bucket}/lock", "out")
    with pytest.raises(NotReadyError, match="lost its lock"):
        stalled.check()
    stalled.release()
    time.sleep(3)
    with pytest.raises(NotReadyError, match="another run"):
        locks.acquire(f"{bucket}/lock", "out")
    heir.release()


def test_a_copied_manifest_gives_no_right_to_the_files_it_lists(root):
    publish(root, OLD)
    storage.write_bytes(f"{root}/v2.manifest.json", storage.read_bytes(f"{root}/c.manifest.json"))
    with pytest.raises(DamagedRecordError, match="is a copy that describes c"):
        Publisher(Output.at_prefix(f"{root}/v2"), "test")
