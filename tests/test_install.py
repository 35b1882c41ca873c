import subprocess
import sys
import venv

import pytest

from support import CASES, PROJECT
from support.corpus import dataset_files

pytestmark = pytest.mark.install


def build_wheel(folder):
    subprocess.run(["git", "clone", PROJECT, folder / "source"], check=True)
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, folder / "source"], check=True)  # via the sdist
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", [build_wheel, lambda _: f"git+{PROJECT.as_uri()}"], ids=["wheel", "git"])
def test_the_last_commit_installs_and_runs_in_a_new_environment(source, prefect, tmp_path):
    venv.create("env", with_pip=True)
    subprocess.run(["env/bin/pip", "install", "-q", "-c", PROJECT / "constraints.txt", source(tmp_path)], check=True)
    case = CASES / "corpus" / "megatron_uint16"
    words = ["tokenize", case / "config.yaml", f"input={case / 'input.jsonl'}", "runner=processes"]
    subprocess.run(["env/bin/feedmill", *words], check=True)
    assert dataset_files("out") == dataset_files(case / "expected")
