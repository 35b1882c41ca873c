"""For each job: an output that was published, an input that has changed since, and what a rerun must give."""

import gzip
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from feedmill.core import storage
from support import PROJECT, cli, settle
from support.checkpoints import table_files
from support.corpus import index_bytes, small_tokenizer, some_texts
from support.files import jsonl
from support.mortal import Run, write_files
from support.s3_server import objects_in

AWKWARD_NAME = "a [b] *é 水%20+#?"
NOT_DATA = re.compile(r"\.feedmill/|manifest\.json$|journal\.json$|report\.html$|\.part$")


def _texts():
    old = {"in/a.jsonl": jsonl(some_texts(40)), "in/b.jsonl.gz": gzip.compress(jsonl(some_texts(10, 1)), mtime=0)}
    return old, old | {"in/a.jsonl": jsonl(some_texts(70)) + b"broken\n"}


def _datasets():
    def dataset(name, tokens):
        return {f"in/{name}.bin": bytes(range(4 * tokens)), f"in/{name}.idx": index_bytes([tokens], [1])}

    return dataset("a", 3), dataset("a", 3) | dataset("b", 5)


def _tables():
    def day(first):
        return ("city,clicked\n" + "".join(f"c{first + n % 17},{n % 2}\n" for n in range(300))).encode()

    old = {"recipe.yaml": b"columns: {city: categorical, clicked: label}", "test.csv": day(9), "in/1.csv": day(0)}
    return old, old | {"in/2.csv": day(10), "test.csv": day(20)}


def _dumps():
    def dump(*keys):
        tables = {"users": table_files(list(keys)), "items": table_files([7]), "ads": table_files([*keys, 9])}
        return {f"in/sparse-model-1/{name}/{path}": data for name in tables for path, data in tables[name].items()}

    return dump(1, 2), dump(1, 2, 3)


def _example(name, newcomer):
    folder = PROJECT / "examples" / name
    new = {f"in/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {path: data for path, data in new.items() if newcomer not in path}, new


TOKENIZE = "tokenize input=ROOT/in output_prefix=ROOT/out/c tokenizer_model=TOKENIZER max_malformed=1"
SCENES = {
    "tokenize": (f"{TOKENIZE} subset_mb=0.003", _texts),
    "parts": (f"{TOKENIZE} merge=false part_mb=0.003 valid_fraction=0.3", _texts),
    "merge": ("merge input=ROOT/in output_prefix=ROOT/out/c", _datasets),
    "records": ("records recipe=ROOT/recipe.yaml train=ROOT/in test=ROOT/test.csv output=ROOT/out", _tables),
    "checkpoint": ("checkpoint test=ROOT/in output=ROOT/out ready=now export=true", _dumps),
    "tasklogs": ("tasklogs input=ROOT/in output=ROOT/out", lambda: _example("tasklogs", "device_1")),
    "serving": ("serving input=ROOT/in output=ROOT/out", lambda: _example("serving", "4120")),
}


def read_tree(folder):
    if storage.is_s3(folder):  # from the server's memory, which is many times faster
        start = f"{folder.split('/', 3)[3]}/"
        return {
            key.removeprefix(start): each.value for key, each in objects_in(folder).items() if key.startswith(start)
        }
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def _data(tree):
    return {path: data for path, data in tree.items() if not NOT_DATA.search(path)}


def _blended(data):
    """No trainer knows of a part that the blend does not list."""
    names = re.findall(r"c_parts/([^\"]+)", data.get("c.blend.json", b"").decode())
    named = {f"c_parts/{name}{suffix}" for name in names for suffix in (".bin", ".idx")}
    assert named <= data.keys()
    return {path: each for path, each in data.items() if "c_parts" not in path or path in named}


def _shape(tree):
    """Work files have random names. A lock or a memo is no litter, and may be absent."""
    names = (re.sub(r"[0-9a-f]{32,}", "*", path) for path in tree if not path.endswith("lock"))
    return sorted(names)


def _lasting(receipt):
    """Without what a link to a final file renews: that file's version, and so the checksum."""
    bare, finals = re.subn(rb'"version":"[^"]*"(?=,"is_final":true)', b"", receipt)
    return bare.partition(b",")[2] if finals else receipt


@dataclass
class Scene:
    """`undisturbed` is the run that replaced `old` by `new`."""

    name: str
    root: str
    s3: object

    def __post_init__(self):
        self.root = f"{self.root}/{AWKWARD_NAME}"
        command, inputs = SCENES[self.name]
        self.words = [word.replace("ROOT", self.root) for word in command.split()]
        self.words = [
            word.replace("TOKENIZER", small_tokenizer()) if "TOKENIZER" in word else word for word in self.words
        ]
        self.out = f"{self.root}/out"
        self.old_input, self.new_input = ({f"{self.root}/{path}": each[path] for path in each} for each in inputs())
        write_files(self.old_input), settle()
        self.run_here()
        self.old = read_tree(self.out)
        write_files({uri: data for uri, data in self.new_input.items() if self.old_input.get(uri) != data}), settle()
        self.undisturbed = self.run_well()
        self.new = read_tree(self.out)
        assert _data(self.old) != _data(self.new)

    def run(self, trap=None, *more):
        return Run([*self.words, *more], trap).wait()

    def run_here(self):
        outcome = cli(*self.words)
        assert outcome.status == 0, outcome.err

    def run_well(self, *more):
        run = self.run(None, *more)
        assert run.status == 0, run.outcome.err
        return run

    def restore(self, tree):
        present = read_tree(self.out)
        if storage.is_local(self.out):
            shutil.rmtree(self.out)
            present = {}
        for path in present.keys() - tree:
            storage.remove(f"{self.out}/{path}")
        write_files({f"{self.out}/{path}": data for path, data in tree.items() if present.get(path) != data})

    def publishing_steps(self):
        """From the journal's first write to the run's end. The first work file that is pruned stands for all."""
        steps = self.undisturbed.steps
        first = next(at for at, step in enumerate(steps) if step.endswith("journal.json"))
        pruning = [at for at, step in enumerate(steps) if re.match(r"(remove|delete_object) .*/[0-9a-f]{32,}\.", step)]
        return [at for at in range(first, len(steps)) if at not in pruning[1:]]

    def assert_honest(self):
        """A reader finds the old output, the new one, or one that is visibly not whole."""
        seen, old, new = _data(tree := read_tree(self.out)), _data(self.old), _data(self.new)
        if self.name == "parts":
            seen, old, new = map(_blended, (seen, old, new))
        assert seen.items() <= old.items() or seen.items() <= new.items()
        assert all(path.replace(".idx", ".bin") in seen for path in seen)
        assert self.name != "records" or "feature_map.parquet" in seen
        if self.name == "records" and storage.is_local(self.out):
            train = {path for path in seen if path.startswith("train/")}
            assert train in (set(), *({path for path in each if path.startswith("train/")} for each in (old, new)))
        is_open = any(path.endswith("journal.json") for path in tree)
        assert is_open or seen in (old, new)
        assert cli("verify", self.out).status == int(is_open)

    def assert_recovers(self, may_rebuild=False):
        """A rerun gives the new bytes, keeps the receipts that it needs, and leaves nothing else."""
        if storage.is_s3(self.root):
            self.s3.reset(), self.s3.let_leases_expire(self.root)
        before = read_tree(self.out)
        self.run_here()
        after = read_tree(self.out)
        assert _data(after) == _data(self.new)
        assert _shape(after) == _shape(self.new)
        receipts = [path for path in before.keys() & after if re.search(r"[0-9a-f]{64}\.json$", path)]
        if self.name == "parts":  # a subset's tokens lie only in its part, so the work that is kept is a whole part
            receipts = [path for path in receipts if b'"facts"' in before[path]]
        redone = [path for path in receipts if _lasting(before[path]) != _lasting(after[path])]
        assert may_rebuild or redone == []
        assert os.listdir("tmp") == []
        assert not (storage.is_s3(self.root) and self.s3.open_uploads(self.root))
        assert not any(path.is_dir() and not any(path.iterdir()) for path in Path(self.out).glob("[!.]*"))
