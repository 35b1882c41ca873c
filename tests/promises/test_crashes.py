"""Promise 4: SIGKILL and Ctrl-C, for the real command."""

import signal
from pathlib import Path

import pytest

from support import TALLY
from support.mortal import SPRUNG, Run, Trap, interrupt


def check_after_a_kill(scene, run, kind):
    assert run.status in (-signal.SIGKILL, 0), run.outcome.err
    scene.assert_honest()
    scene.assert_recovers()
    TALLY[f"kills {kind}"] += bool(run.status)
    return run.status


@pytest.mark.quick("tokenize s3", "parts local", "merge local", "records local", "checkpoint s3", "tasklogs local")
def test_a_kill_at_each_step_of_publishing(scene, some):
    statuses = []
    for step in some(scene.publishing_steps(), quick=2):
        scene.restore(scene.old)
        statuses.append(check_after_a_kill(scene, scene.run(Trap(step)), "at a step of publishing"))
    assert any(statuses)


@pytest.mark.quick("serving s3", "parts s3")
def test_a_kill_during_the_work_or_at_any_moment(scene, some, rng):
    for step in some(range(scene.publishing_steps()[0]), quick=1, long=2):
        scene.restore(scene.old)
        assert check_after_a_kill(scene, scene.run(Trap(step)), "at a step of the work")
        scene.restore(scene.old)
        run = Run(scene.words).kill_after(rng.uniform(0.3, 0.9) * scene.undisturbed.seconds)
        check_after_a_kill(scene, run, "at a random moment")


@pytest.mark.quick("records s3")
def test_a_run_outlives_a_killed_worker(scene, rng):
    if scene.name == "merge":
        pytest.skip("it has no workers")
    scene.restore(scene.old)
    run = scene.run(Trap(rng.randrange(2), is_in_worker=True), "runner=processes", "workers=1")
    assert (run.status, "A worker was killed" in run.outcome.err) == (0, True), run.outcome.err
    scene.assert_honest()
    scene.assert_recovers()
    TALLY["kills of a worker"] += 1


@pytest.mark.quick("serving local", "records s3")
def test_ctrl_c_stops_the_run_at_once_and_harms_nothing(scene, some):
    for step in some(range(scene.publishing_steps()[0] + 3), quick=1, long=1):
        scene.restore(scene.old)
        run = scene.run(Trap(step, interrupt))
        assert (Path(SPRUNG).exists(), run.status) == (True, 130), run.outcome.err
        assert run.outcome.err == "Error: Interrupted. Run again to go on from the finished subsets.\n"
        scene.assert_honest()
        scene.assert_recovers()
        TALLY["interruptions"] += 1
