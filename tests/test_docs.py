import subprocess
import sys

from support import PROJECT


def test_the_reference_page_is_what_the_models_say():
    made = subprocess.run([sys.executable, PROJECT / "docs/make_reference.py"], capture_output=True, check=True).stdout
    assert made == (PROJECT / "docs/reference.md").read_bytes(), "run: make docs"
