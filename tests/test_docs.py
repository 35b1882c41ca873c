import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import PROJECT, cli

PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")])


def test_the_reference_page_is_what_the_models_say():
    made = subprocess.run([sys.executable, PROJECT / "docs/make_reference.py"], capture_output=True, check=True).stdout
    assert made == (PROJECT / "docs/reference.md").read_bytes(), "run: make docs"


@pytest.mark.parametrize("example", ["text", "instructions", "chat"])
def test_every_row_of_an_example_is_kept(example, monkeypatch):
    monkeypatch.chdir(PROJECT)
    assert " 0 dropped" in cli("preview", f"examples/{example}/config.yaml", "--rows", "99").out


def commands_of(page):
    """Not those with a placeholder in capitals, a bucket or a lasting server, which other tests have."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)
    commands = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    ours = [words[1:] for words in commands if words[0] == "feedmill" and words[1] not in ("up", "deployments")]
    return [words for words in ours if not re.search(r"s3://|\b[A-Z]{3,}\b", " ".join(words))]


@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_work(prefect, page):
    shutil.copytree(PROJECT / "examples", "examples")
    for words in commands_of(page):
        outcome = cli(*(words[:-2] if ">" in words else words))
        assert outcome.status == 0, (words, outcome.err)
        if ">" in words:
            Path(words[-1]).write_text(outcome.out)


def test_the_tutorials_nights_print_what_it_shows(prefect):
    shutil.copytree(PROJECT / "examples", "examples")
    section = (PROJECT / "docs/tutorial.md").read_text().partition("## 4.")[2]
    plan, commands, shown, *_ = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    Path("PLAN.yaml").write_text(plan)
    printed = ""
    for command in commands.splitlines():
        if command.startswith("feedmill "):
            printed += cli(*command.split()[1:]).out
        else:
            subprocess.run(command, shell=True, check=True)
    assert printed.replace(f"{Path.cwd()}/", "") == shown
    assert Path(json.loads(Path("out/nightly/sft/latest").read_text())["path"], "sft_train.parquet").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]


def test_every_imported_package_is_declared():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, some in project["optional-dependencies"].items() if name not in ("dev", "bench") for each in some
    ]
    declared = {canonicalize_name(Requirement(each).name) for each in project["dependencies"] + extras}
    source = "".join(
        path.read_text()
        for top in ("feedmill", "flows", "tasks", "deployments")
        for path in (PROJECT / top).rglob("*.py")
    )
    imported = set(re.findall(r"^ *(?:from|import) (\w+)(?=[\w.]* import |[\w.]*(?: as \w+)?$)", source, re.MULTILINE))
    owners = packages_distributions()
    foreign = [name for name in imported - {"feedmill"} if name in owners]
    assert len(foreign) > 20
    assert [name for name in foreign if not declared & set(map(canonicalize_name, owners[name]))] == []
