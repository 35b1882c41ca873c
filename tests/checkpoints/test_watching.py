"""Each dump is checked once. The flows are called directly here; `test_unattended.py` has them served."""

import os
import shutil

import pytest

from feedmill.checkpoints.report import VerdictError
from feedmill.core.errors import ConfigError, FeedmillError
from feedmill.core.storage import locks
from support import settle
from support.checkpoints import write_table
from support.files import put
from support.plans import write_plan

WATCH = {"test": "dumps", "golden": "golden", "ready": "marker", "timeout_seconds": 60}


@pytest.fixture
def flows(prefect):
    from feedmill.flows import plans

    return plans


def save(side, step, keys=(1, 2), is_marked=True, root="."):
    write_table(f"{root}/{side}/sparse-model-{step}/users", list(keys))
    if is_marked:
        put(f"{root}/{side}/sparse-model-{step}/_SUCCESS", b"")
    settle()


def watch(root=".", **changes):
    return write_plan(root, watch={"model": {"config": WATCH | changes}})


def verdicts(flows, plan):
    return [line.partition(",")[0].partition(".")[0] for line in flows.sweep(plan, "model")]


def test_a_dump_is_checked_once_unless_a_side_or_an_option_changes(flows, root):
    plan = watch(root)
    for side in ("dumps", "golden"):
        save(side, 1, root=root)
    assert (verdicts(flows, plan), verdicts(flows, plan)) == (["Step 1: match"], [])
    for change in (
        lambda: save("dumps", 1, (2, 1), root=root),
        lambda: save("golden", 1, (2, 1), root=root),
        lambda: watch(root, atol=1),
    ):
        change()
        assert verdicts(flows, plan) == ["Step 1: match"]
    assert verdicts(flows, plan) == []


def test_a_notice_and_a_sweep_share_their_results(flows, prefect):
    plan = watch()
    for side, step in ((side, step) for side in ("dumps", "golden") for step in (1, 2)):
        save(side, step)
    os.symlink("dumps", "link")
    first = flows.dump("dumps/sparse-model-1", None, plan)
    assert verdicts(flows, plan) == ["Step 2: match"]
    checks = len(prefect.runs("checkpoint"))
    assert flows.dump("link", 1, plan).folder == first.folder
    assert (flows.dump("dumps", 2, plan).verdict, len(prefect.runs("checkpoint"))) == ("match", checks)
    with pytest.raises(ConfigError, match=r"No watch of .* holds"):
        flows.dump("golden", 1, plan)
    assert flows.dump("golden", 1).folder.startswith(os.path.abspath("feedmill-checks/step-1/"))


def test_a_notice_checks_the_folder_that_it_names_and_a_sweep_finds_one_without_a_step(flows):
    plan = watch(ready="now")
    for side, keys in (("dumps", [1]), ("golden", [2])):
        save(side, 1), write_table(f"{side}/sparse-final/users", keys)
    write_table("dumps/other-run/sparse-model-1/users", [1])
    settle()
    with pytest.raises(VerdictError, match="mismatch"):
        flows.dump("dumps/sparse-final", None, plan)
    assert verdicts(flows, plan) == [f"{os.getcwd()}/dumps/other-run: waiting", "Step 1: match"]
    with pytest.raises(FeedmillError, match="sparse-final: mismatch"):
        flows.sweep(watch(ready="now", atol=1), "model")
    with pytest.raises(ConfigError, match="is not step 2"):
        flows.dump("dumps/sparse-model-1", 2, plan)


def test_losses_of_steps_without_a_checkpoint_are_swept_too(flows):
    for side, loss in (("dumps", 9.0), ("golden", 0.4)):
        save(side, 1), put(f"{side}/03dump_loss/0_rank_loss.json", b'{"1": 0.5, "2": %f}' % loss)
    with pytest.raises(FeedmillError, match="dumps: mismatch"):
        flows.sweep(watch(ready="now", parts=["sparse", "loss"]), "model")


def test_a_mismatch_fails_its_run_once_with_the_report_and_other_dumps_go_on(flows, prefect):
    plan = watch()
    for step, keys in ((1, (1, 2)), (2, (1, 3))):
        save("golden", step), save("dumps", step, keys)
    with pytest.raises(FeedmillError, match="Step 2: mismatch"):
        flows.sweep(plan, "model")
    good, bad = prefect.runs("checkpoint")[-2:]
    assert (bad["state_type"], good["state_type"], verdicts(flows, plan)) == ("FAILED", "COMPLETED", [])
    assert "keys only in test (1): 3" in prefect.artifacts(bad)[0]
    with pytest.raises(VerdictError):
        flows.dump("dumps", 2, plan)
    assert "An earlier run" in prefect.artifacts(prefect.runs("dump")[-1])[0]


def test_an_unfinished_dump_waits_then_fails_once_and_is_no_result(flows):
    save("golden", 1), save("dumps", 1, is_marked=False)
    assert verdicts(flows, watch()) == ["Step 1: waiting"]
    plan = watch(timeout_seconds=0)
    with pytest.raises(FeedmillError, match="Step 1: incomplete"):
        flows.sweep(plan, "model")
    assert verdicts(flows, plan) == ["Step 1: waiting"]
    with pytest.raises(VerdictError, match="incomplete"):
        flows.dump("dumps", 1, plan)
    put("dumps/sparse-model-1/_SUCCESS", b"")
    with locks.held(os.path.abspath("out/model/step-1/.feedmill/lock"), "/"):
        assert verdicts(flows, plan) == ["Step 1: waiting"]
    assert verdicts(flows, plan) == ["Step 1: match"]


def test_a_crashed_check_is_no_result(flows, monkeypatch):
    from feedmill.core.publish.publisher import Publisher

    plan = watch(golden=None)
    save("dumps", 1)
    with monkeypatch.context() as patched:
        patched.setattr(Publisher, "publish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            flows.sweep(plan, "model")
    assert verdicts(flows, plan) == ["Step 1: healthy"]
    shutil.rmtree("dumps")
    assert "holds no dump" in flows.sweep(plan, "model")[0]


def test_a_dump_that_loses_a_table_before_its_check_is_incomplete(flows, monkeypatch):
    write_table("dumps/sparse-model-1/items", [1]), save("dumps", 1)
    checkpoint = flows.checkpoint
    monkeypatch.setattr(
        flows, "checkpoint", lambda config: (shutil.rmtree("dumps/sparse-model-1/items"), checkpoint(config))[1]
    )
    with pytest.raises(FeedmillError, match="Step 1: incomplete"):
        flows.sweep(watch(golden=None), "model")


def test_a_watch_compares_each_dump_with_the_one_before_also_once_that_is_gone(flows):
    plan = watch(golden=None)
    save("dumps", 1), save("dumps", 2)
    assert verdicts(flows, plan) == ["Step 1: healthy", "Step 2: healthy"]
    shutil.rmtree("dumps")
    write_table("dumps/sparse-model-3/users", [1, 2], embedding=[[0, 0]] * 2), put("dumps/_SUCCESS", b""), settle()
    with pytest.raises(VerdictError) as error:
        flows.dump("dumps", 3, plan)
    assert (error.value.report.warnings, [point["step"] for point in error.value.report.history]) == (
        ["dead_table"],
        [1, 2, 3],
    )
