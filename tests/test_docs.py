import subprocess
import sys

import pytest

from support import PROJECT, cli


def test_the_reference_page_is_what_the_models_say():
    made = subprocess.run([sys.executable, PROJECT / "docs/make_reference.py"], capture_output=True, check=True).stdout
    assert made == (PROJECT / "docs/reference.md").read_bytes(), "run: make docs"


@pytest.mark.parametrize("example", ["text", "instructions", "chat"])
def test_every_row_of_an_example_is_kept(example, monkeypatch):
    monkeypatch.chdir(PROJECT)
    assert " 0 dropped" in cli("preview", f"examples/{example}/config.yaml", "--rows", "99").out
