"""Each feature as a whole command, beside the plainest run on the same data: on a disk, and with `--minio` on S3."""

import argparse
import gzip
import json
import re
import shutil
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import s3fs
from captures import write_capture
from chats import write_chats
from embeddings import DIM, write_table
from measure import FEEDMILL, measure, workplace
from rankers import make_table
from slow_s3 import slow_s3
from vllm_server import write_profiles

DOCUMENTS, CHATS, ROWS, KEYS, FILES = 20_000, 10_000, 300_000, 300_000, 1000
TEXT = "tokenize output_prefix={out}/c tokenizer_model=openai-community/gpt2 input={root}/"
CHAT = (
    "tokenize output_prefix={out}/c tokenizer_model=HuggingFaceTB/SmolLM2-135M-Instruct handler_name=ChatHandler "
    "input={root}/chats.jsonl "
)
TABLE = "records output={out} recipe={root}/recipe.json train={root}/"
DUMP = "checkpoint output={out} ready=now test={root}/"
GROUPS = [
    {
        "`tokenize`, JSON Lines": TEXT + "c.jsonl",
        "`verify`": "verify {first}",
        "`inspect`": "inspect {first}",
        "`merge`": "merge output_prefix={out}/m input=[{first}/c_text_document,{first}/c_text_document]",
        "`--dry-run`": TEXT + "c.jsonl --dry-run",
        **{f"From `{name}`": TEXT + name for name in ("c.jsonl.gz", "c.json", "c.parquet", "c.arrow", "c.csv")},
        "With a step that keeps all": TEXT + "c.jsonl steps=copy:copy",
        "With `valid_fraction`": TEXT + "c.jsonl valid_fraction=0.01",
        f"From {FILES:,} files": TEXT + "texts",
    },
    {
        "`tokenize`, chats": CHAT,
        "`preview`": CHAT.replace("tokenize ", "preview "),
        "Packed and shuffled": CHAT + "pack=true seq_length=8192 shuffle=true",
        **{f"To `{name}`": CHAT + f"output_format={name}" for name in ("parquet", "datasets", "bridge")},
    },
    {
        "`records`, CSV": TABLE + "t.csv",
        "Shuffled and compressed": TABLE + "t.csv shuffle=true gzip=true",
        "As many cells in 900 columns": TABLE.replace("recipe.json", "wide.json") + "wide.csv",
        f"From {FILES:,} files ": TABLE + "tables",
    },
    {
        "`checkpoint`, one table": DUMP + "one golden={root}/one",
        "As 300 tables": DUMP + "many golden={root}/many",
        "`diff`, 300 tables": "diff {root}/many {root}/many",
    },
    {"`tasklogs`": "tasklogs output={out} input={root}/capture"},
    {"`serving`": "serving output={out} input={root}/profiles"},
]


def write_texts(corpus: Path, folder: Path) -> None:
    with corpus.open("rb") as file:
        lines = list(islice(file, DOCUMENTS))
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
    write_chats(corpus, folder / "chats.jsonl", CHATS)


def write_tables(folder: Path) -> None:
    table, options = make_table(0, ROWS), pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
    parts = [table.slice(at * ROWS // 50, ROWS // 50) for at in range(50)]
    wide = pa.table({f"{name}_{at}": part[name] for at, part in enumerate(parts) for name in part.column_names})
    for own, path, recipe in ((table, "t.csv", "recipe.json"), (wide, "wide.csv", "wide.json")):
        pyarrow.csv.write_csv(own, folder / path, options)
        columns = {name: {"c": "categorical", "f": "dense", "y": "label"}[name[0]] for name in own.column_names}
        (folder / recipe).write_text(json.dumps({"columns": columns}))
    (folder / "tables").mkdir()
    for at in range(FILES):
        pyarrow.csv.write_csv(table.slice(at * ROWS // FILES, ROWS // FILES), folder / f"tables/{at:04}.csv", options)


def write_inputs(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    write_texts(corpus, folder), write_tables(folder)
    keys, rows = np.arange(KEYS), np.random.default_rng(0).standard_normal((KEYS, DIM), np.float32)
    write_table(folder / "one", keys, rows.__getitem__)
    for at, part in enumerate(np.split(keys, 300)):
        write_table(folder / "many", part, rows[part].__getitem__)
        (folder / "many/table").rename(folder / f"many/t{at}")
    write_capture(folder / "capture", 200_000), write_profiles(folder / "profiles", 50_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--minio", type=Path, help="MinIO's program")
    parser.add_argument("--only", default="", help="a pattern for the rows to time, beside their groups' first ones")
    arguments = parser.parse_args()
    with workplace() as folder, slow_s3(arguments.minio, folder / "s3") if arguments.minio else nullcontext():
        write_inputs(arguments.corpus, folder / "in")
        if arguments.minio:
            s3fs.S3FileSystem().mkdir("bench"), s3fs.S3FileSystem().put(str(folder / "in"), "bench/in", recursive=True)
        for command in (TEXT + "texts/0000.jsonl", CHAT):  # describes each tokenizer, once
            measure([*FEEDMILL, *command.format(root=folder / "in", out=folder / "warm").split()])
            shutil.rmtree(folder / "warm")
        print("| Command | Disk s | Times the first | S3 s | Times the first |\n|---|---|---|---|---|")
        for number, group in enumerate(GROUPS):
            firsts, chosen = {}, [name for name in group if re.search(arguments.only, name)]
            for at, name in enumerate(dict.fromkeys([next(iter(group)), *chosen] if chosen else [])):
                cells = []
                for place in (folder, "s3://bench")[: 1 + bool(arguments.minio)]:
                    paths = {
                        "root": f"{place}/in",
                        "out": f"{place}/out{number}-{at}",
                        "first": f"{place}/out{number}-0",
                    }
                    seconds = measure([*FEEDMILL, *group[name].format(**paths).split()]).wall_seconds
                    cells += [f"{seconds:.1f}", f"{seconds / firsts.setdefault(place, seconds):.1f}" * bool(at)]
                print(f"| {name.strip()} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
