"""The steps of `tokenize` that no worker shares, for 10 TB in 100,000 files on a simulated S3 server.

The server is a dictionary that counts requests, and the workers' results are made up. The rates of one worker and of
a merge are measured on a real corpus.
"""

import argparse
import bisect
import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError
from measure import own_peak_bytes

from feedmill.core.hashing import key_of
from feedmill.core.publish.publisher import Publisher
from feedmill.core.report.manifest import OutputFile, Rows
from feedmill.core.storage import s3
from feedmill.core.work.receipts import Receipt, Tally
from feedmill.core.work.subsets import SubsetUnit
from feedmill.core.work.units import Done, build
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.megatron.indexed import DatasetSummary
from feedmill.corpus.mixes.parts import DonePart, PartFacts, PartUnit
from feedmill.corpus.plan import TokenizePlan, find_inputs, find_tokenizer, plan_tokenizing
from feedmill.corpus.publish import publish_datasets
from feedmill.corpus.publish_mix import collect_parts, publish_parts
from feedmill.flows.running import in_groups
from feedmill.tasks.common import Group

FILES, FILE_BYTES, WORKERS, REQUEST_SECONDS = 100_000, 10**8, 64, 0.05
SETTINGS = {"tokenizer_model": "openai-community/gpt2", "append_eod": True}


class SimulatedS3:
    """As much of s3fs as feedmill uses. An object is its bytes, or only their number."""

    def __init__(self) -> None:
        self.objects: dict[str, bytes | int] = {}
        self.requests, self._sorted, self._now = 0, list[str](), datetime.now(UTC)

    def _describe(self, key: str) -> dict[str, Any]:
        size = content if isinstance(content := self.objects[key], int) else len(content)
        return {"Key": key, "Size": size, "ContentLength": size, "ETag": str(hash(content)), "LastModified": self._now}

    def _list(self, prefix: str, token: int | None) -> dict[str, Any]:
        if token is None:
            self._sorted = sorted(key for key in self.objects if key.startswith(prefix))
        at, files, folders = token or 0, [], []
        while at < len(self._sorted) and len(files) + len(folders) < 1000:
            name, slash, _ = self._sorted[at].removeprefix(prefix).partition("/")
            folders += [{"Prefix": f"{prefix}{name}/"}] if slash else []
            files += [] if slash else [self._describe(self._sorted[at])]
            at = bisect.bisect(self._sorted, f"{prefix}{name}0") if slash else at + 1
        more = {"IsTruncated": at < len(self._sorted), "NextContinuationToken": at}
        return {"Contents": files, "CommonPrefixes": folders, **more}

    def cat_file(self, uri: str, start: int | None = None, end: int | None = None, **_: object) -> bytes:
        self.call_s3("head_object", Key=(key := s3.split(uri)[1]))
        return self.objects[key][start:end]

    def call_s3(self, method: str, **request: Any) -> dict[str, Any]:
        self.requests, key = self.requests + 1, request.get("Key")
        if method == "list_objects_v2":
            return self._list(request["Prefix"], request.get("ContinuationToken"))
        etag = self._describe(key)["ETag"] if key in self.objects else None
        if request.get("IfMatch", etag) != etag or (etag and "IfNoneMatch" in request):
            raise OSError from ClientError({"ResponseMetadata": {"HTTPStatusCode": 412}}, method)
        if method in ("put_object", "upload_part"):
            earlier_parts = self.objects[key] if request.get("PartNumber", 1) > 1 else b""
            self.objects[key] = earlier_parts + request["Body"]
        elif method == "delete_object":
            self.objects.pop(key, None)
        elif method == "head_object" and key not in self.objects:
            raise FileNotFoundError(key)
        return {"UploadId": "1"} | (self._describe(key) if key in self.objects else {})


def pretend_work(server: SimulatedS3, plan: TokenizePlan, unit: PartUnit) -> DonePart:
    """What a worker would return, and leave in storage."""
    part, (train, valid), rows, tokens = unit.part, plan.build.handler.datasets, 20_000, 15 * 10**6

    def receipt(key: str) -> Receipt:
        server.objects[s3.split(plan.work.stage.receipt_uri(key))[1]] = 500
        holds = {train: {"documents": rows, "sequences": rows, "tokens": tokens}, valid: {}}
        return Receipt(
            key=key, files={}, tally=Tally(rows=Rows(read=rows, written=rows), counts={"fast_texts": 1}, holds=holds)
        )

    subsets = [
        each.model_copy(update={"content_hash": key_of(each.file.uri, each.start)[:32]}) for each in part.subsets
    ]
    units = [SubsetUnit(plan.work.stage, each, plan.build) for each in subsets]
    done = [Done(each, receipt(each.key()), False) for each in units]
    name = f"{part.source}_train_text_document-{subsets[0].content_hash[:20]}"
    rows_in_part, tokens_in_part = rows * len(done), tokens * len(done)
    sizes = {f"{name}.bin": 2 * tokens_in_part, f"{name}.idx": 42 + 20 * rows_in_part}
    files = [OutputFile(path=path, size_bytes=size_bytes, sha256=key_of(name)) for path, size_bytes in sizes.items()]
    server.objects |= {s3.split(f"{plan.config.parts_folder}/{path}")[1]: sizes[path] for path in sizes}
    dataset = DatasetSummary(
        name=name, dtype="uint16", documents=rows_in_part, sequences=rows_in_part, tokens=tokens_in_part
    )
    unit.subsets, unit.facts = done, PartFacts(datasets={train: dataset}, files=files, versions=["", ""])
    return Done(unit, receipt(key_of(name)), reused=False)


def time_night(server: SimulatedS3, night: str) -> float:
    """Prints a row for each step, and gives their seconds, with time for each request."""
    total_seconds = 0.0

    @contextmanager
    def step(name: str) -> Iterator[None]:
        nonlocal total_seconds
        start, before = time.perf_counter(), server.requests
        yield
        seconds, requests = time.perf_counter() - start, server.requests - before
        total_seconds += seconds + requests * REQUEST_SECONDS
        print(f"| {night} | {name} | {seconds:.3g} | {requests:,} | {own_peak_bytes() / 10**6:,.0f} |")

    sources = [{"name": f"s{number}", "input": f"s3://b/in/s{number}"} for number in range(4)]
    mix = {"sources": sources, "valid_fraction": 0.001, "merge": False, "output_prefix": "s3://b/out/mix"}
    config = TokenizeConfig.parse(SETTINGS | mix)
    tokenizer = find_tokenizer(config)
    with Publisher(config.target, "tokenize") as publisher:
        with step("Listing and planning"):
            plan = plan_tokenizing(config, find_inputs(config), tokenizer.spec)
        with step(f"Pickling {len(plan.parts):,} parts as {len(groups := in_groups(plan.part_units()))} tasks"):
            sum(len(pickle.dumps(Group(parts))) for parts in groups)
        results = [pretend_work(server, plan, unit) for unit in plan.part_units()]
        with step(f"Checking {len(plan.work.subsets):,} subsets and publishing"):
            publish_parts(plan, *collect_parts(plan, results), publisher)
    return total_seconds


def measure_rates(corpus: Path, folder: Path) -> tuple[float, float]:
    """Input bytes a second: of one worker once it has loaded the tokenizer, and of a merge on a local disk."""
    settings = {"input": [str(corpus)] * 4, "output_prefix": f"{folder}/c", "workers": 1}
    config = TokenizeConfig.parse(SETTINGS | settings)
    with Publisher(config.target, "tokenize") as publisher:
        plan = plan_tokenizing(config, find_inputs(config), find_tokenizer(config).store())
        build(plan.work.units(plan.build)[0])
        start = time.perf_counter()
        done = list(map(build, plan.work.units(plan.build)))
        middle = time.perf_counter()
        publish_datasets(plan, done, publisher)
    size_bytes = 4 * corpus.stat().st_size
    return size_bytes / (middle - start), size_bytes / (time.perf_counter() - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus, server = parser.parse_args().corpus.absolute(), SimulatedS3()
    s3._filesystem = lambda: server
    server.objects |= {f"in/s{number % 4}/{number:06}.jsonl": FILE_BYTES for number in range(FILES)}
    print("| Night | Step | Wall s | Requests | Peak MB so far |\n|---|---|---|---|---|")
    serial_seconds = time_night(server, "First")
    server.objects |= {f"in/s0/new-{number:06}.jsonl": FILE_BYTES for number in range(100)}
    time_night(server, "With 100 more files")
    with tempfile.TemporaryDirectory(prefix="feedmill-bench-") as folder:
        worker_rate, merge_rate = measure_rates(corpus, Path(folder))
    shared_seconds, merge_seconds = FILES * FILE_BYTES / worker_rate / WORKERS, FILES * FILE_BYTES / merge_rate
    print(f"\nOne worker: {worker_rate / 10**6:.3g} MB/s. A merge on a local disk: {merge_rate / 10**6:.3g} MB/s.")
    print(
        f"Projected for {WORKERS} workers: {shared_seconds / 60:.0f} min of tokenizing, "
        f"{serial_seconds / 60:.1f} min of serial steps at {REQUEST_SECONDS} s a request, "
        f"and {merge_seconds / 60:.0f} min more to merge on a disk."
    )


if __name__ == "__main__":
    main()
