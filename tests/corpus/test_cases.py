import pytest

from support import CASES, cli
from support.corpus import dataset_files
from support.inline import run_inline

NAMES = sorted(path.name for path in (CASES / "corpus").iterdir())
# The original tools do these things without being asked.
CONSENTS = {
    "sft_custom_template": ["allow_new_tokens=true"],
    "sft_llama3_added_token": ["allow_new_tokens=true"],
    "sft_seq_length": ["max_dropped=60%"],
}


@pytest.mark.parametrize("settings", [["workers=1"], ["workers=2"], ["workers=2", "subset_mb=0.0002"]], ids=" ".join)
@pytest.mark.parametrize("name", NAMES)
def test_case_matches_the_original_byte_for_byte(name, settings, prefect, tmp_path, monkeypatch):
    monkeypatch.chdir(CASES / "corpus" / name)
    if "subset_mb=0.0002" in settings:
        monkeypatch.setattr("feedmill.corpus.plan.FAST_ENGINE_FROM_MB", 0)
    stem = "merged" if name == "merge_groups" else "train9"
    words = ["tokenize", "config.yaml", f"output_prefix={tmp_path / stem}", *settings, *CONSENTS.get(name, [])]
    outcome = cli(*words) if "subset_mb=0.0002" in settings else run_inline(cli, *words)
    assert outcome.status == 0, outcome.err
    assert dataset_files(tmp_path) == dataset_files("expected")
    assert cli("verify", tmp_path / stem).status == 0
