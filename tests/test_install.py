import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import CASES, PROJECT
from support.corpus import GPT2, dataset_files, folder_of

pytestmark = pytest.mark.install


OFFLINE_JOBS = """
ip link set lo up
python3 -m venv env
env/bin/pip install --quiet --no-index --find-links wheels feedmill
PATH=$PWD/env/bin:$PATH
feedmill up > up.log &
trap "kill $!; wait" EXIT
until grep -q "The UI is at" up.log; do kill -0 $!; sleep 1; done
feedmill tokenize examples/text/config.yaml tokenizer_name_or_path=./gpt2
feedmill records examples/clicks/config.yaml
feedmill checkpoint test=examples/checkpoints/test golden=examples/checkpoints/golden output=out/check ready=now
feedmill tasklogs input=examples/tasklogs output=out/tasks
feedmill serving input=examples/serving output=out/serving
HF_HUB_OFFLINE=1 feedmill tokenize examples/text/config.yaml 2> refusal.log || true
"""


def test_the_last_commit_installs_from_git_and_runs_in_a_new_environment(prefect):
    venv.create("env", with_pip=True)
    subprocess.run(
        ["env/bin/pip", "install", "-q", "-c", PROJECT / "constraints.txt", f"git+{PROJECT.as_uri()}"], check=True
    )
    case = CASES / "corpus" / "megatron_uint16"
    words = ["tokenize", case / "config.yaml", f"input={case / 'input.jsonl'}", "runner=processes"]
    subprocess.run(["env/bin/feedmill", *words], check=True)
    assert dataset_files("out") == dataset_files(case / "expected")


def test_its_wheels_install_and_run_all_five_jobs_with_no_network(tmp_path):
    isolated = ["unshare", "--net", "--map-root-user"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("no network namespace can be made")
    subprocess.run(["git", "clone", "--quiet", PROJECT, "source"], check=True)
    subprocess.run(
        [sys.executable, "-m", "build", "--sdist", "--outdir", ".", "source"], check=True, capture_output=True
    )
    wheels = ["wheel", "-q", "-c", "source/constraints.txt", "-w", "wheels", next(tmp_path.glob("*.tar.gz"))]
    subprocess.run([sys.executable, "-m", "pip", *wheels], check=True)
    shutil.copytree(folder_of(GPT2), "gpt2"), shutil.copytree("source/examples", "examples"), shutil.rmtree("source")
    bare = {
        "HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).resolve().parent}:{os.environ['PATH']}",
        "DO_NOT_TRACK": "1",
    }
    subprocess.run([*isolated, "sh", "-ec", OFFLINE_JOBS], env=bare, check=True, timeout=1200)
    assert len(list(Path("out").rglob("*report.html"))) == 5
    assert "Copy its files to a folder" in Path("refusal.log").read_text()
