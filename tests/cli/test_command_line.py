import os
import subprocess
import sys
from pathlib import Path

import pytest

from feedmill.cli.options import parse_config
from feedmill.corpus.config import TokenizeConfig
from support import cli
from support.corpus import GPT2, folder_of, tokenize
from support.files import put

BASE = ["input=in.jsonl", "output_prefix=out/c", "tokenizer_model=owner/name"]


def parse(*words):
    return parse_config("tokenize", TokenizeConfig, list(words), {})[0]


def test_megatrons_flags_work_as_typed():
    flags = (
        "--input day=1/a.jsonl --output-prefix 007 --json-keys text title --append-eod --workers 8 --partitions=2 "
        "--tokenizer_type HuggingFaceTokenizer --tokenizer-model owner/name --keep-sequential-samples"
    )
    config = parse(*flags.split())
    assert (config.input, config.output_prefix) == ([os.path.abspath("day=1/a.jsonl")], os.path.abspath("007"))
    assert (config.json_keys, config.append_eod, config.workers, config.tokenizer) == (
        ["text", "title"],
        True,
        8,
        "owner/name",
    )


def test_paths_that_look_like_settings_stay_paths():
    paths = [put(f"lang={language}/a.jsonl", ["a"]) for language in ("de", "en")]
    config = parse(*BASE[1:], "--input", *paths, "lang=french")
    assert (config.input, config.lang) == (list(map(os.path.abspath, paths)), "french")


def test_flags_win_over_the_file_and_pairs_over_both():
    Path("c.yaml").write_text(
        "\ufeffinput: a\r\noutput-prefix: 2024-01-02\r\njson_keys: [no, 007]\r\nworkers: 3\r\nlang: x\r\n"
    )
    config = parse("--append-eod", "c.yaml", "--lang", "y", "--workers", "4", "+workers=5", "tokenizer_model=a#b")
    assert (config.json_keys, config.lang, config.workers, config.tokenizer) == (["no", "007"], "y", 5, "a#b")
    assert config.output_prefix.endswith("/2024-01-02")
    assert parse("c.yaml", *BASE, "json_keys=[a, b]", "workers=null").workers is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*BASE, "apend_eod=true"], "Unknown key apend_eod. Did you mean append_eod?"),
        ([*BASE, "--json-key", "a"], "Did you mean --json-keys?"),
        ([*BASE, "workers=0"], "workers must be at least 1, not '0'."),
        ([*BASE, "workers=many"], "workers must be a whole number, not 'many'."),
        ([*BASE, "work_name=a/b"], "work_name: 'a/b' must be a name of letters, digits"),
        ([*BASE, "max_malformed=1.5"], "max_malformed: give a whole number of records, or a share"),
        ([*BASE, "output_prefix=out/"], "such as out/corpus"),
        ([*BASE, "json_keys=[a, a]"], "none may repeat"),
        ([*BASE, "json_keys=[a"], "broken YAML"),
        ([*BASE, "seq_length=5"], "seq_length needs a handler_name"),
        ([*BASE, "tokenizer_type=GPT2BPETokenizer"], "Use HuggingFaceTokenizer"),
        ([*BASE, "output_prefix=${name}"], "does not fill in"),
        ([*BASE[1:], "input=gs://bucket/a"], "gs:// is not supported"),
        ([*BASE, "--input"], "expected at least one argument"),
        (BASE[1:], "input is required"),
        (BASE[:2], "Name a tokenizer"),
        ([*BASE, "handler_name=SharegptStyleInstructionHandler"], "Use ChatHandler"),
        (["."], "such as input=."),
        ([*BASE, "input=other"], "Keep one, or write input=[A,B]"),
        (["absent.yaml"], "absent.yaml: no such file"),
        (["twice.yaml"], "twice.yaml, line 2: broken YAML (input is given twice)"),
    ],
)
def test_a_bad_config_is_refused_before_any_server_is_needed(words, message):
    Path("twice.yaml").write_text("input: a\ninput: b\n")
    outcome = cli("tokenize", *words)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["tokenize", "--help"],
        ["inspect", "out/c"],
        ["verify", "out/c"],
        ["preview", *BASE],
        ["tokenize", *BASE, "--dry-run"],
    ],
    ids=" ".join,
)
def test_plain_commands_import_neither_prefect_nor_transformers(words):
    put("in.jsonl", ["a"])
    tokenize()
    words = [word.replace("owner/name", folder_of(GPT2)) for word in words]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "feedmill", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "feedmill.core.errors" in imported
    assert not imported & {"prefect", "transformers", "datasets"}
