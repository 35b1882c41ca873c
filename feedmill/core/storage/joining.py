"""Joining objects on an S3 server, within Amazon's limits on a multipart upload."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from itertools import pairwise
from typing import NamedTuple

from feedmill.core import progress
from feedmill.core.errors import InputError, NotReadyError
from feedmill.core.storage import s3
from feedmill.core.storage.base import FileInfo, Ticket

LEAST_PART_BYTES, MOST_PARTS = 5 * 2**20, 10_000
USUAL_PART_BYTES = 256 * 2**20
"""A server copies this much well within a request's timeout."""
COPIES_AT_ONCE, MOST_BYTES_FETCHED_AT_ONCE = 16, 512 * 2**20

_takes_unequal_parts: dict[str, bool] = {}
"""By bucket, once it is known."""


class Range(NamedTuple):
    source: FileInfo
    start: int
    end: int


Part = list[Range]
"""One range, which the server copies, or several small ones, which must be fetched and sent again."""


def _size(part: Part) -> int:
    return sum(each.end - each.start for each in part)


def plan_parts(sources: Sequence[FileInfo]) -> Iterator[Part]:
    """Every part but the last has at least `LEAST_PART_BYTES`."""
    total_bytes, small = sum(source.size_bytes for source in sources), Part()
    most_bytes = min(max(USUAL_PART_BYTES, math.ceil(2 * total_bytes / MOST_PARTS)), s3.MAX_PART_BYTES)
    for source in sources:
        start = min(LEAST_PART_BYTES - _size(small), source.size_bytes) if small else 0
        small += [Range(source, 0, start)] if start else []
        if _size(small) == LEAST_PART_BYTES:
            yield small
            small = []
        if (rest := source.size_bytes - start) >= LEAST_PART_BYTES:
            count = math.ceil(rest / most_bytes)
            ends = [start + rest * number // count for number in range(count + 1)]
            yield from ([Range(source, *span)] for span in pairwise(ends))
        elif rest:
            small.append(Range(source, start, source.size_bytes))
    if small:
        yield small


def plan_equal_parts(sources: Sequence[FileInfo]) -> Iterator[Part]:
    """For a store that takes no others, as Cloudflare R2. A part that spans two sources must be fetched."""
    least_bytes = USUAL_PART_BYTES if len(sources) == 1 else LEAST_PART_BYTES
    part_bytes = max(least_bytes, math.ceil(sum(source.size_bytes for source in sources) / MOST_PARTS))
    part, room = Part(), part_bytes
    for source in sources:
        start = 0
        while start < source.size_bytes:
            part.append(Range(source, start, end := min(start + room, source.size_bytes)))
            start, room = end, room - (end - start)
            if not room:
                yield part
                part, room = [], part_bytes
    if part:
        yield part


def _send(uri: str, upload_id: str, number: int, part: Part) -> str:
    place = {"UploadId": upload_id, "PartNumber": number}
    progress.advance(_size(part))
    if _size(part) < LEAST_PART_BYTES or len(part) > 1:
        body = b"".join(s3.read_range(source.uri, start, end) for source, start, end in part)
        return str(s3.call("upload_part", uri, Body=body, **place)["ETag"])
    ((source, start, end),) = part
    bucket, key = s3.split(source.uri)
    copy = {"CopySource": {"Bucket": bucket, "Key": key}, "CopySourceRange": f"bytes={start}-{end - 1}"}
    try:
        return str(
            s3.call("upload_part_copy", uri, CopySourceIfMatch=source.version, **copy, **place)["CopyPartResult"][
                "ETag"
            ]
        )
    except OSError as error:
        if s3.http_status(error) == 412:
            raise NotReadyError(f"{source.uri} changed during the run. Run again.") from error
        raise


def _upload(uri: str, parts: list[Part]) -> Ticket:
    upload_id = s3.call("create_multipart_upload", uri)["UploadId"]
    fetched_bytes = max((_size(part) for part in parts if len(part) > 1), default=1)
    pool = ThreadPoolExecutor(max(1, min(COPIES_AT_ONCE, MOST_BYTES_FETCHED_AT_ONCE // fetched_bytes)))
    try:
        sent = [pool.submit(copy_context().run, _send, uri, upload_id, n, part) for n, part in enumerate(parts, 1)]
        return [upload_id, *(future.result() for future in sent)]
    except BaseException:
        pool.shutdown(cancel_futures=True)
        with suppress(*s3.ERRORS):  # the next owner of the output abandons it
            s3.call("abort_multipart_upload", uri, UploadId=upload_id)
        raise
    finally:
        pool.shutdown()


def _are_unequal_parts_taken(source: FileInfo, scratch: str) -> bool:
    """A store tells only when an upload is completed, so a small one is tried. `source` is longer than a least part."""
    if (bucket := s3.split(scratch)[0]) not in _takes_unequal_parts:
        backend = s3.S3Backend()
        backend.abandon_uploads(scratch, exact=True)
        sizes = (LEAST_PART_BYTES, LEAST_PART_BYTES + 1, LEAST_PART_BYTES)
        ticket = _upload(scratch, [[Range(source, 0, size_bytes)] for size_bytes in sizes])
        try:
            backend.commit(scratch, scratch, ticket)
        except OSError as error:
            if (status := s3.http_status(error)) not in (400, 404):
                raise
            _takes_unequal_parts[bucket] = status == 404  # it was completed by a try whose answer was lost
            backend.abandon_uploads(scratch, exact=True)
        backend.remove(scratch)
    return _takes_unequal_parts.setdefault(bucket, True)


def join(uri: str, sources: Sequence[FileInfo], scratch: str) -> Ticket:
    """An upload that only awaits its commit. Sources that are too many for one are first joined at `scratch`."""
    if sum(source.size_bytes for source in sources) > MOST_PARTS * s3.MAX_PART_BYTES // 2:
        raise InputError(f"{uri} would be too large for one object. Set merge=false, or merge fewer datasets.")
    parts, largest = list(plan_parts(sources)), max(sources, key=lambda source: source.size_bytes)
    is_unequal = any(_size(part) != _size(parts[0]) for part in parts[1:-1]) or _size(parts[-1]) > _size(parts[0])
    if len(sources) == 1 or (is_unequal and not _are_unequal_parts_taken(largest, f"{scratch}.trial")):
        parts = list(plan_equal_parts(sources))
    if len(parts) <= MOST_PARTS:
        return _upload(uri, parts)
    backend, groups, step = s3.S3Backend(), list[FileInfo](), MOST_PARTS // 10
    try:
        for first in range(0, len(parts), step):
            group = f"{scratch}.{first}"
            backend.abandon_uploads(group, exact=True)
            backend.commit(group, group, _upload(group, parts[first : first + step]))
            groups += filter(None, [backend.stat(group)])
        return join(uri, groups, f"{scratch}.more")
    finally:
        for each in groups:
            backend.remove(each.uri)


def copy(source: FileInfo, uri: str) -> None:
    if source.size_bytes <= USUAL_PART_BYTES:
        bucket, key = s3.split(source.uri)
        s3.call("copy_object", uri, CopySource={"Bucket": bucket, "Key": key})
    else:
        backend = s3.S3Backend()
        backend.abandon_uploads(uri, exact=True)
        try:
            backend.commit(uri, uri, join(uri, [source], uri))
        except OSError:
            backend.abandon_uploads(uri, exact=True)
            raise
