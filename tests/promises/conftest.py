import itertools
import os
import random

import pytest

from support import PROJECT
from support.scenes import SCENES, Scene

STORAGES = ("local", "s3")


def pytest_generate_tests(metafunc):
    """The long set has every job on each storage. The quick set has those that a test's `quick` mark names."""
    if "scene" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("quick")
        everywhere = [f"{name} {kind}" for name, kind in itertools.product(SCENES, mark.kwargs.get("on", STORAGES))]
        metafunc.parametrize("scene", everywhere if metafunc.config.getoption("--soak") else mark.args, indirect=True)


@pytest.fixture
def scene(request, prefect, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(PROJECT / "tests"), os.getenv("PYTHONPATH")])))
    name, kind = request.param.split()
    root = request.getfixturevalue({"s3": "bucket", "small": "small_disk"}.get(kind, "tmp_path"))
    return Scene(name, str(root), s3)


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


@pytest.fixture
def some(rng, soak):
    """A seeded choice for the quick set, and a larger one, or all, for the long set."""

    def choose(items, quick, long=None):
        items = list(items)
        return rng.sample(items, min(len(items), (long or len(items)) if soak else quick))

    return choose
