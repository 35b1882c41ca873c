"""Seeded random histories of an operator's folder. After each step the job runs, and must be right or be refused.

What is right comes from readers that use nothing of feedmill's, or for the profiles from a run into an empty folder.
"""

import csv
import datetime
import itertools
import json
import os
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
from tokenizers.pre_tokenizers import ByteLevel

from feedmill.core.errors import ExitStatus, FeedmillError
from support import settle
from support.checkpoints import write_table
from support.corpus import read_documents, small_tokenizer, write_dataset
from support.inline import run_inline, run_job
from support.killing import Killed, killed_at
from support.plans import write_plan
from support.records import read
from support.serving import call, profile
from support.tasklogs import capture, story

LETTERS = sorted(ByteLevel.alphabet())


def files_in(folder, pattern="*"):
    return sorted(path for path in Path(folder).rglob(pattern) if path.is_file())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in files_in(folder)}


def texts_of(prefix):
    return ["".join(LETTERS[token] for ids in each for token in ids) for each in read_documents(prefix)]


def blended_texts(blend):
    prefixes = [prefix for words in json.loads(Path(blend).read_text()).values() for prefix in (words or [])[1::2]]
    return Counter(text for prefix in prefixes for text in texts_of(prefix))


def distinct(paths):
    """A file once, however many links lead to it."""
    return list({path.stat().st_ino: path for path in paths}.values())


class History:
    """`root/in` holds the input's pieces, and `root/out` the output."""

    choices = {}
    """The values that each setting may have."""
    pattern = "*"
    steps = ("add", "add", "edit", "append", "rename", "move", "link", "repeat", "delete", "change_setting")
    steps += (
        "lose_some",
        "lose_work",
        "restore_some",
        "restore_one",
        "move_all",
        "add_neighbour",
        "kill",
        "kill",
        "rest",
    )

    def __init__(self, rng, folder):
        self.rng, self._numbers, self._folder = rng, itertools.count(1), Path(folder)
        self.root = self._folder / "root"
        self.settings = {key: rng.choice(values) for key, values in self.choices.items()}
        self.repeated, self.theirs, self._backups, self.log = [], {}, [], []
        self.source.mkdir(parents=True)
        self.add(), self.add()

    source = property(lambda self: self.root / "in")
    out = property(lambda self: self.root / "out")

    def name(self):
        return f"{self.rng.choice('abcxyz')}{next(self._numbers)}"

    def pieces(self):
        return files_in(self.source, self.pattern)

    def piece(self):
        return self.rng.choice(self.pieces() or [self.add()])

    def companions(self, piece, new):
        """The pairs of paths that go along when a piece is renamed or linked."""
        return [(piece, new)]

    def add(self):
        self.write(piece := self.source / self.pattern.replace("*", self.name()))
        return piece

    def edit(self):
        self.write(self.piece())

    def append(self):
        self.edit()

    def rename(self, subfolder=""):
        (piece := self.piece()).parent.joinpath(subfolder).mkdir(exist_ok=True)
        for old, new in self.companions(piece, piece.parent / subfolder / self.pattern.replace("*", self.name())):
            if old.is_symlink():
                new.symlink_to(os.path.relpath(old.resolve(), new.parent)), old.unlink()
            else:
                old.rename(new)

    def move(self):
        for _ in range(self.rng.choice([1, 4])):
            self.rename("below")

    def link(self):
        for old, new in self.companions(self.piece(), self.source / self.pattern.replace("*", self.name())):
            new.symlink_to(os.path.relpath(old, new.parent))

    def repeat(self):
        self.repeated = [*self.repeated[-2:], self.piece().relative_to(self.root)]

    def named(self):
        """The pieces that the input lists one by one after a `repeat`."""
        extra = [self.root / path for path in self.repeated if (self.root / path).is_file()]
        return [*self.pieces(), *extra] if extra else []

    def delete(self):
        for old, _ in self.companions(piece := self.piece(), piece):
            shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()

    def change_setting(self):
        key = self.rng.choice(list(self.choices))
        self.settings = self.settings | {key: self.rng.choice(self.choices[key])}

    def own_files(self):
        return [path for path in files_in(self.out) if path.relative_to(self.root) not in self.theirs]

    def lose_some(self):
        for path in self.rng.sample(files := self.own_files(), min(len(files), self.rng.choice([1, 2, 8]))):
            path.unlink()

    def lose_work(self):
        for folder in list(self.out.rglob(".feedmill")):
            shutil.rmtree(folder)

    def restore_some(self, share=None):
        share = share or self.rng.choice([0.2, 0.5, 1])
        for path, data in self.rng.choice(self._backups or [{}]).items():
            if self.rng.random() < share:
                self._restore(path, data)

    def restore_one(self):
        backup = self.rng.choice(self._backups or [{}])
        if visible := [path for path in backup if not any(part.startswith(".") for part in path.parts)]:
            self._restore(path := self.rng.choice(visible), backup[path])

    def _restore(self, path, data):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(data)

    def move_all(self):
        new = self._folder / self.name()
        if self.rng.random() < 0.5:
            self.root.rename(new)
        else:
            shutil.copytree(self.root, new, symlinks=True)
        self.root = new

    def add_neighbour(self):
        """Files of someone else's, some with names that the job may want."""
        path = self.out / self.rng.choice(["report.html", "c.report.html", "notes.txt", "train/notes.txt"])
        if not path.exists():
            self._restore(path.relative_to(self.root), b"mine")
            self.theirs[path.relative_to(self.root)] = b"mine"

    def kill(self):
        self.rng.choice([self.add, self.edit, self.change_setting])(), settle()
        with suppress(Killed), killed_at(self.rng.randrange(60)):
            self.attempt()
        self.rng.choice([self.rest, self.rest, self.lose_work])()

    def rest(self):
        pass

    def attempt(self):
        try:
            return self.run()
        except FeedmillError as error:
            if error.exit_status != ExitStatus.REFUSED:
                raise
            self.log.append(f"  refused: {error}")
            return None

    def walk(self, length):
        """Gives how many runs were green. After a refusal the operator mostly takes the step back."""
        green = 0
        for step in ["rest", *self.rng.choices(self.steps, k=length - 1)]:
            before = {key: value.copy() if hasattr(value, "copy") else value for key, value in vars(self).items()}
            shutil.copytree(self.root, spare := self._folder / "spare", symlinks=True)
            self.log.append(step)
            getattr(self, step)()
            settle()
            self.theirs = {path: data for path, data in self.theirs.items() if self._holds(path, data)}
            inputs = self.input_contents()
            self.before_run(step)
            report = self.attempt()
            assert self.input_contents() == inputs
            assert all(self._holds(path, data) for path, data in self.theirs.items())
            if report:
                self.check(report)
                self._backups.append({path.relative_to(self.root): path.read_bytes() for path in self.own_files()})
                green += 1
            elif self.rng.random() < 0.8:
                vars(self).update(before, log=self.log)
                shutil.rmtree(self.root, ignore_errors=True), spare.rename(self.root)
            shutil.rmtree(spare, ignore_errors=True)
        return green

    def _holds(self, path, data):
        return (self.root / path).is_file() and (self.root / path).read_bytes() == data

    def input_contents(self):
        return contents(self.source)

    def before_run(self, step):
        pass


class Tokenize(History):
    pattern = "*.jsonl"
    choices = {
        "merge": [True, False],
        "valid_fraction": [0, 0, 0.3],
        "subset_mb": [64, 0.0002],
        "part_mb": [0.0002, 0.001],
        "keep_subsets": [True, True, False],
        "has_sources": [False, True],
    }

    def write(self, piece, mode="w"):
        with piece.open(mode) as file:
            file.writelines(json.dumps({"text": self.name()}) + "\n" for _ in range(self.rng.choice([3, 3, 25])))

    def append(self):
        self.write(self.piece(), "a")

    def add_neighbour(self):
        super().add_neighbour()
        name, before = self.rng.choice(["c_web", "c_web_train", "d"]), contents(self.out)
        with suppress(FeedmillError):
            run_job("tokenize", input=self.piece(), output_prefix=self.out / name, tokenizer_model=small_tokenizer())
        for path, data in contents(self.out).items():
            if before.get(path) != data and not path.parts[0].startswith("."):
                assert path not in before or "out" / path in self.theirs or path.name.startswith(f"{name}.")
                self.theirs["out" / path] = data

    def run(self):
        settings, paths = dict(self.settings), self.named() or [self.source]
        where = {"sources": [{"name": "web", "input": paths}]} if settings.pop("has_sources") else {"input": paths}
        return run_job("tokenize", output_prefix=self.out / "c", tokenizer_model=small_tokenizer(), **where, **settings)

    def expected(self):
        pieces = self.named() or distinct(self.pieces())
        return [json.loads(line)["text"] for piece in pieces for line in piece.read_text().splitlines()]

    def check(self, report):
        assert report.rows.written == len(self.expected())
        if report.sources:
            assert blended_texts(self.out / "c.blend.json") == Counter(self.expected())
        else:
            assert texts_of(self.out / "c_text_document") == self.expected()


class Parts(Tokenize):
    choices = Tokenize.choices | {"merge": [False]}


class Merge(History):
    """Earlier merges lie among its input."""

    pattern = "*.idx"
    choices = {"force": [False, False, True]}
    steps = (*History.steps, "merge_beside", "merge_beside", "move_all")

    def write(self, piece):
        for path, _ in self.companions(piece, piece):
            path.unlink(missing_ok=True)
        write_dataset(piece.with_suffix(""), [[[next(self._numbers)]] for _ in range(self.rng.randint(1, 3))])

    def companions(self, piece, new):
        return [(piece.with_suffix(suffix), new.with_suffix(suffix)) for suffix in (".bin", ".idx")]

    def merge_beside(self):
        with suppress(FeedmillError):
            run_job("merge", input=sorted({self.piece(), self.piece()}), output_prefix=self.source / self.name())

    def run(self):
        return run_job("merge", input=self.named() or [self.source], output_prefix=self.out / "c", **self.settings)

    def check(self, report):
        pieces = self.named() or sorted(self.pieces(), key=lambda path: str(path.with_suffix("")))
        parts = [read_documents(piece.with_suffix("")) for piece in pieces]
        assert read_documents(self.out / "c") == [document for part in parts for document in part]
        owners = Counter(document for part in parts for document in set(map(str, part)))
        assert self.named() or max(owners.values()) == 1, "a folder's documents were doubled"


def ids_in(folder):
    table = pq.read_table(Path(folder, "feature_map.parquet")).to_pydict()
    return dict(zip(table["id"], table["value"], strict=True))


def cities_in(folder):
    values = ids_in(folder)
    return [values[number] for row in read(folder=str(folder)) for number in row]


class Records(History):
    pattern = "*.csv"
    choices = {"subset_mb": [64, 0.00005], "rows_per_file": [None, 4], "keep_subsets": [True, True, False]}
    steps = (*History.steps, "restore_map")
    given, _witnesses = {}, {}

    def write(self, piece, mode="w"):
        with piece.open(mode) as file:
            file.write("city,clicked\n" * (mode == "w"))
            file.writelines(f"{self.rng.choice(['old', self.name()])},1\n" for _ in range(self.rng.choice([2, 9])))

    def append(self):
        self.write(self.piece(), "a")

    def restore_map(self):
        for path, data in self.rng.choice(self._backups or [{}]).items():
            if path.name == "feature_map.parquet":
                self._restore(path, data)

    def run(self):
        (recipe := self.root / "recipe.yaml").write_text("columns: {city: categorical, clicked: label}")
        return run_job("records", recipe=recipe, train=self.named() or self.source, output=self.out, **self.settings)

    def before_run(self, step):
        """Ids can only be kept while something still tells of them."""
        if not any(self._holds(path, data) for path, data in self._witnesses.items()):
            self.given = {}

    def expected(self):
        pieces = self.named() or distinct(self.pieces())
        return [row["city"] for piece in pieces for row in csv.DictReader(piece.read_text().splitlines())]

    def check(self, report):
        assert cities_in(self.out) == self.expected()
        assert self.given.items() <= ids_in(self.out).items(), "an id has changed its meaning"
        witnesses = [*files_in(self.out, "*.manifest.json"), *files_in(self.out, "*.stamp")]
        self.given, self._witnesses = ids_in(self.out), {p.relative_to(self.root): p.read_bytes() for p in witnesses}


class Nights(Tokenize):
    """A plan that keeps two nights of parts and of records. Each run is another night."""

    choices = {"part_mb": [0.0002, 0.001], "valid_fraction": [0, 0.3]}
    steps = ("add", "edit", "append", "rename", "delete", "change_setting", "kill", "kill", "lose_work", "rest")
    steps += ("pin", "pin", "rename_night", "lose_some", "lose_some", "restore_one")
    day, given, blends = 0, {}, {}

    def nights(self):
        return sorted(path.parent for path in files_in(self.out / "text", "*.blend.json")) or [self.root]

    def pin(self):
        (self.rng.choice(self.nights()) / "PINNED").touch()

    def rename_night(self):
        if (night := self.rng.choice(self.nights())) != self.root:
            night.rename(night.with_name(f"kept-{self.name()}"))

    def own_files(self):
        """What keeps the books. A lost part or an old blend that is put back would be the operator's own doing."""
        return [path for path in files_in(self.out) if path.name.endswith(("manifest.json", "nights.json", ".parquet"))]

    def run(self):
        from feedmill.flows.plans import nightly

        self.day += 1
        rows = "".join(f"{text},1\n" for text in self.expected())
        (self.root / "clicks.csv").write_text(f"city,clicked\n{rows}")
        text = {"input": "in", "tokenizer_model": small_tokenizer(), "merge": False, **self.settings}
        jobs = {
            "text": {"job": "tokenize", "config": text},
            "clicks": {"job": "records", "config": {"recipe": "recipe.yaml", "train": "clicks.csv"}},
        }
        date = datetime.date(2025, 1, 1) + datetime.timedelta(self.day)
        return run_inline(nightly, write_plan(self.root, keep=2, jobs=jobs), date)

    def before_run(self, step):
        latest = self.out / "clicks/latest"
        last_map = [Path(json.loads(latest.read_text())["path"], "feature_map.parquet")] if latest.exists() else []
        has_stamp = (self.out / "clicks/.feedmill/records/feature_map.stamp").exists()
        if not (has_stamp or any(map(Path.exists, last_map))):  # ids can only be kept while something tells of them
            self.given = {}

    def check(self, report):
        text, clicks = (json.loads((self.out / job / "latest").read_text())["path"] for job in ("text", "clicks"))
        assert blended_texts(f"{text}/text.blend.json") == Counter(self.expected())
        assert cities_in(clicks) == self.expected()
        assert self.given.items() <= ids_in(clicks).items(), "an id has changed its meaning"
        self.given, self.blends = ids_in(clicks), dict(self.blends)
        for blend in files_in(self.out / "text", "*.blend.json"):
            assert self.blends.setdefault(blend.read_bytes(), blended_texts(blend)) == blended_texts(blend)


class Profiles(History):
    """For the jobs whose input is a folder of captures."""

    def repeat(self):
        (shutil.copytree if (piece := self.piece()).is_dir() else shutil.copy)(
            piece, self.source / self.pattern.replace("*", self.name())
        )

    def pieces(self):
        return sorted(path for path in self.source.rglob(self.pattern) if path.exists())

    def run(self, out=None):
        return run_job(self.job, **self.where(), output=out or self.out, **self.settings)

    def where(self):
        return {"input": self.source}

    def check(self, report):
        fresh = self.run(folder := self._folder / "fresh")
        varying = {"folder", "config", "subsets", "warnings", "key", "file_keys"}
        assert report.model_dump(exclude=varying) == fresh.model_dump(exclude=varying)
        assert all((self.out / file.path).read_bytes() == (folder / file.path).read_bytes() for file in fresh.outputs)
        shutil.rmtree(folder)


class Tasklogs(Profiles):
    job, pattern = "tasklogs", "PROF_*"
    choices = {"from_ms": [None, 0.00001], "keep_subsets": [True, True, False]}

    def write(self, piece):
        ticks = itertools.accumulate(self.rng.choices(range(1, 99), k=2 * self.rng.randint(1, 3)))
        words = (f"{side}{tick}" for side, tick in zip(itertools.cycle("SE"), ticks))
        capture(story(" ".join(words)), root=piece, device="device_0")


class Serving(Profiles):
    job, pattern = "serving", "ms_service_*.db"
    choices = {"trace": [True, False], "keep_subsets": [True, True, False]}

    def write(self, piece):
        number = next(self._numbers)
        piece.unlink(missing_ok=True)
        profile(call(self.name(), at_ms=number), pid=number, root=self._folder / "new").rename(piece)


class Checkpoint(Profiles):
    job, pattern = "checkpoint", "table_*"
    choices = {"export": [True, True, False], "max_keys": [5, 1000]}
    source = property(lambda self: self.root / "in" / "sparse-model-1")

    def write(self, piece):
        write_table(piece, self.rng.sample(range(99), self.rng.randint(1, 4)))

    def move(self):
        self.rename()

    def where(self):
        return {"test": self.source, "ready": "now"}

    def attempt(self):
        """A verdict such as `invalid` is a refusal too."""
        from feedmill.checkpoints.report import VerdictError

        with suppress(VerdictError):
            return super().attempt()


HISTORIES = [Tokenize, Parts, Merge, Records, Nights, Tasklogs, Serving, Checkpoint]
