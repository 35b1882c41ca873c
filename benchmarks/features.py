"""Each feature beside the plainest run on the same data, and a copy of that data: on a disk, and on S3."""

import argparse
import gzip
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import s3fs
from captures import write_capture
from chats import write_chats
from embeddings import DIM, write_table
from measure import FEEDMILL, HERE, measure, workplace
from rankers import make_table
from slow_s3 import slow_s3
from vllm_server import write_profiles

from feedmill.jobs import JOBS

DOCUMENTS, CHATS, ROWS, KEYS, FILES = 20_000, 10_000, 300_000, 300_000, 1000
TEXT = "tokenize output_prefix={out}/c tokenizer_model=openai-community/gpt2 input={root}/"
CHAT = (
    "tokenize output_prefix={out}/c tokenizer_model=HuggingFaceTB/SmolLM2-135M-Instruct handler_name=ChatHandler "
    "input={root}/chats.jsonl "
)
TABLE = "records output={out} recipe={root}/recipe.json train={root}/"
DUMP = "checkpoint output={out} ready=now test={root}/"
COPY = "copy {root}/%s {out}"
CALLERS = [sys.executable, HERE / "callers.py"]
GROUPS = [
    {
        "`tokenize`, JSON Lines": TEXT + "c.jsonl",
        "Only copying that file": COPY % "c.jsonl",
        "`verify`": "verify {first}",
        "`inspect`": "inspect {first}",
        "`merge`": "merge output_prefix={out}/m input=[{first}/c_text_document,{first}/c_text_document]",
        "`--dry-run`": TEXT + "c.jsonl --dry-run",
        **{f"From `{name}`": TEXT + name for name in ("c.jsonl.gz", "c.json", "c.parquet", "c.arrow", "c.csv")},
        "With a step that keeps all": TEXT + "c.jsonl steps=copy:copy",
        "With `valid_fraction`": TEXT + "c.jsonl valid_fraction=0.01",
        "With `merge=false`": TEXT + "c.jsonl merge=false",
        f"From {FILES:,} files": TEXT + "texts",
        "Only copying those files": COPY % "texts",
    },
    {
        "`tokenize`, chats": CHAT,
        "`preview`": CHAT.replace("tokenize ", "preview "),
        "Packed and shuffled": CHAT + "pack=true seq_length=8192 shuffle=true",
        **{f"To `{name}`": CHAT + f"output_format={name}" for name in ("parquet", "datasets", "bridge")},
    },
    {
        "`records`, CSV": TABLE + "t.csv",
        "`verify` of the records": "verify {first}",
        "Parquet to Parquet": TABLE.replace("recipe.json", "columns.json") + "t.parquet output_format=parquet",
        "Shuffled and compressed": TABLE + "t.csv shuffle=true gzip=true",
        "As many cells in 900 columns": TABLE.replace("recipe.json", "wide.json") + "wide.csv",
        f"From {FILES:,} tables": TABLE + "tables",
    },
    {
        "`checkpoint`, one table": DUMP + "one golden={root}/one",
        "Only copying the table": COPY % "one",
        "As 300 tables": DUMP + "many golden={root}/many",
        "`diff`, 300 tables": "diff {root}/many {root}/many",
        "Only copying the 300 tables": COPY % "many",
    },
    {"`tasklogs`": "tasklogs output={out} input={root}/capture", "Only copying the capture": COPY % "capture"},
    {"`serving`": "serving output={out} input={root}/profiles", "Only copying the profiles": COPY % "profiles"},
]


def write_texts(corpus: Path, folder: Path, scale: int) -> None:
    with corpus.open("rb") as file:
        lines = list(islice(cycle(islice(file, DOCUMENTS)), DOCUMENTS * scale))
    (folder / "c.jsonl").write_bytes(data := b"".join(lines))
    (folder / "c.jsonl.gz").write_bytes(gzip.compress(data, 1))
    (folder / "c.json").write_bytes(b"[" + b",".join(lines) + b"]")
    table = pa.table({"text": [json.loads(line)["text"] for line in lines]})
    pq.write_table(table, folder / "c.parquet"), pyarrow.csv.write_csv(table, folder / "c.csv")
    with pa.ipc.new_stream(folder / "c.arrow", table.schema) as writer:
        writer.write_table(table, 1000)
    (folder / "texts").mkdir()
    for number in range(FILES):
        (folder / f"texts/{number:04}.jsonl").write_bytes(b"".join(lines[number::FILES]))
    write_chats(corpus, folder / "chats.jsonl", CHATS * scale)


def write_tables(folder: Path, rows: int) -> None:
    table, options = make_table(0, rows), pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
    parts = [table.slice(at * rows // 50, rows // 50) for at in range(50)]
    wide = pa.table({f"{name}_{at}": part[name] for at, part in enumerate(parts) for name in part.column_names})
    for own, path, recipe in ((wide, "wide.csv", "wide.json"), (table, "t.csv", "recipe.json")):
        pyarrow.csv.write_csv(own, folder / path, options)
        columns = {name: {"c": "categorical", "f": "dense", "y": "label"}[name[0]] for name in own.column_names}
        (folder / recipe).write_text(json.dumps({"columns": columns}))
    (folder / "columns.json").write_text(json.dumps({"columns": columns, "layout": "columns"}))
    pq.write_table(table, folder / "t.parquet")
    (folder / "tables").mkdir()
    for at in range(FILES):
        pyarrow.csv.write_csv(table.slice(at * rows // FILES, rows // FILES), folder / f"tables/{at:04}.csv", options)


def write_inputs(corpus: Path, folder: Path, scale: int) -> None:
    folder.mkdir()
    write_texts(corpus, folder, scale), write_tables(folder, ROWS * scale)
    keys, rows = np.arange(KEYS * scale), np.random.default_rng(0).standard_normal((KEYS * scale, DIM), np.float32)
    write_table(folder / "one", keys, rows.__getitem__)
    for at, part in enumerate(np.split(keys, 300)):
        write_table(folder / "many", part, rows[part].__getitem__)
        (folder / "many/table").rename(folder / f"many/t{at}")
    write_capture(folder / "capture", 200_000 * scale), write_profiles(folder / "profiles", 50_000 * scale)


@contextmanager
def serving_deployments() -> Iterator[None]:
    with subprocess.Popen([*FEEDMILL, "up"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def command_line(words: list[str], via: str) -> list[object]:
    if words[0] == "copy":
        return [*CALLERS, *words]
    is_job = words[0] in JOBS.entries and "--dry-run" not in words
    return [*CALLERS, via, *words] if is_job and via != "command" else [*FEEDMILL, *words]


def time_group(number: int, names: list[str], places: list[str], via: str) -> None:
    """Each output goes at once, apart from the first one, which others read."""
    for at, name in enumerate(names):
        cells = []
        for place in places:
            paths = {"root": f"{place}/in", "out": f"{place}/{via}{number}-{at}", "first": f"{place}/{via}{number}-0"}
            cost = measure(command_line(GROUPS[number][name].format(**paths).split(), via))
            cells += [f"{cost.wall_seconds:.1f}", f"{cost.peak_bytes / 10**6:,.0f}" * (via != "served")]
            if at:
                shutil.rmtree(paths["out"], ignore_errors=True)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--minio", type=Path, help="MinIO's program, to time S3 too")
    parser.add_argument("--scale", type=int, default=1, help="how many times the data, in as many files")
    parser.add_argument("--via", nargs="+", choices=["command", "python", "served"], default=["command"])
    parser.epilog = "Through Python and a served deployment, only each group's first row is timed."
    parser.add_argument("--only", default="", help="a pattern for the rows to time, beside their groups' first ones")
    arguments = parser.parse_args()
    with workplace() as folder, ExitStack() as stack:
        write_inputs(arguments.corpus, folder / "in", arguments.scale)
        if arguments.minio:
            stack.enter_context(slow_s3(arguments.minio, folder / "s3"))
            s3fs.S3FileSystem().mkdir("bench"), s3fs.S3FileSystem().put(str(folder / "in"), "bench/in", recursive=True)
        for via in arguments.via:
            with serving_deployments() if via == "served" else ExitStack():
                for command in (TEXT + "texts/0000.jsonl", CHAT.replace("tokenize ", "preview ")):  # describes them
                    measure(command_line(command.format(root=folder / "in", out=folder / via).split(), via))
                print(f"| Via {via} | Disk s | Peak MB | S3 s | Peak MB |\n|---|---|---|---|---|")
                for number, group in enumerate(GROUPS):
                    chosen = [name for name in group if via == "command" and re.search(arguments.only, name)]
                    if chosen or via != "command":
                        places = [str(folder), *["s3://bench"] * bool(arguments.minio)]
                        time_group(number, list(dict.fromkeys([next(iter(group)), *chosen])), places, via)


if __name__ == "__main__":
    main()
