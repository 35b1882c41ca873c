"""S3 and servers that speak it, through s3fs.

Writes are our own multipart uploads: s3fs's file objects publish what they hold when an error or the
garbage collector closes them, and cannot be completed by another process.
"""

import functools
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, cast

import botocore.exceptions as boto
from aiohttp import ClientPayloadError
from botocore.parsers import ResponseParserError
from botocore.session import Session
from s3fs import S3FileSystem
from typing_extensions import Buffer

from feedmill.core.errors import FeedmillError, MissingFileError, StorageError, TransientStorageError, first_line
from feedmill.core.storage.base import FileInfo, Listing, Ticket

FIRST_READ_BYTES = 2**18
FIRST_PART_BYTES = 16 * 2**20
MAX_PART_BYTES = 5 * 2**30
# Some stores take only parts of one size. So parts grow late, and then so that S3's 10,000 of them hold 5 TB.
EQUAL_PARTS, PARTS_PER_DOUBLING = 4000, 750
READ_TIMEOUT_SECONDS = 60
# Huawei OBS, Alibaba OSS and Volcengine TOS refuse the checksums that botocore would append to a body over https.
UNLESS_USER_SETS = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
# Our tasks retry too, so more would make an outage take many minutes to report.
RETRIES = {"max_attempts": ("total_max_attempts", 3), "retry_mode": ("mode", "standard")}

TRANSIENT_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ClientPayloadError,
    ConnectionError,
    ResponseParserError,
    TimeoutError,
)
ERRORS = (OSError, boto.BotoCoreError, boto.ClientError, *TRANSIENT_ERRORS)
EXPIRED_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "SecurityTokenExpired")
PATH_STYLE_CODES = ("VirtualHostDomainRequired", "SecondLevelDomainForbidden", "InvalidPathAccess")
ADDRESSING = (
    "If the store wants the bucket in the host name, as Huawei OBS does, set s3.addressing_style to virtual "
    "in your AWS config file."
)


@functools.cache
def _filesystem() -> S3FileSystem:
    session = Session()

    def is_unset(name: str) -> bool:
        return f"AWS_{name.upper()}" not in os.environ and name not in session.get_scoped_config()

    config = {name: value for name, value in UNLESS_USER_SETS.items() if is_unset(name)}
    limits = {"read_timeout": READ_TIMEOUT_SECONDS, "max_pool_connections": 32}
    retries = dict(ours for name, ours in RETRIES.items() if is_unset(name))
    filesystem = S3FileSystem(
        use_listings_cache=False, skip_instance_cache=True, config_kwargs=config | limits | {"retries": retries}
    )
    # Without credentials, a public bucket can still be read.
    filesystem.anon = filesystem.anon or not (filesystem.key or session.get_credentials())
    filesystem.retries = 1  # botocore retries
    return filesystem


def split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def call(method: str, uri: str, **arguments: object) -> Any:
    bucket, key = split(uri)
    return _filesystem().call_s3(method, Bucket=bucket, Key=key, **arguments)


def _response(error: BaseException) -> dict[str, Any]:
    return getattr(error.__cause__ or error, "response", None) or {}


def http_status(error: BaseException) -> int:
    return int(_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def error_code(error: BaseException) -> str:
    return str(_response(error).get("Error", {}).get("Code", ""))


def explain(uri: str, error: BaseException) -> FeedmillError:
    status, code = http_status(error), error_code(error)
    is_write = getattr(error.__cause__, "operation_name", "") in ("PutObject", "CreateMultipartUpload")
    if code in PATH_STYLE_CODES:
        return StorageError(f"{uri}: storage refused the address ({code}). {ADDRESSING}")
    if code == "NoSuchBucket" or (status == 404 and is_write):
        return StorageError(f"{uri}: there is no such bucket. Check its name, and AWS_ENDPOINT_URL. {ADDRESSING}")
    if code in EXPIRED_CODES:
        return StorageError(f"{uri}: the session token has expired or is not valid ({code}). Renew AWS_SESSION_TOKEN.")
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{uri}: no such object. Check the path.")
    if status in (401, 403) or isinstance(error, PermissionError | boto.NoCredentialsError):
        why = "no credentials were found" if _filesystem().anon else f"{code}: {first_line(error)}"
        return StorageError(
            f"{uri}: access is refused ({why}). Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy."
        )
    is_busy = status in (408, 429, 500, 502, 503, 504) or code == "RequestTimeout"
    if is_busy or (not status and isinstance(error, TRANSIENT_ERRORS)):
        return TransientStorageError(f"{uri}: storage is unreachable ({first_line(error)}). Try again later.")
    said = first_line(error.__cause__ or error)
    return StorageError(f"{uri}: storage refused the request ({said}). Check the path and the AWS settings.")


def _describe(uri: str, size_bytes: int, entry: dict[str, Any]) -> FileInfo:
    return FileInfo(uri, size_bytes, entry["ETag"], changed_ns=int(entry["LastModified"].timestamp() * 1e9))


def _pages(folder: str, **options: str) -> Iterator[dict[str, Any]]:
    bucket, key = split(folder)
    request = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", **options}
    while True:
        yield (page := _filesystem().call_s3("list_objects_v2", **request))
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def _objects(bucket: str, page: dict[str, Any]) -> Iterator[FileInfo]:
    return (_describe(f"s3://{bucket}/{each['Key']}", each["Size"], each) for each in page.get("Contents", []))


def list_tree(root: str) -> dict[str, Listing]:
    """A request for each thousand objects, however many folders they lie in."""
    listings = {root: Listing([], [])}

    def listing_of(folder: str) -> Listing:
        if folder not in listings:
            listing_of(folder.rpartition("/")[0]).folders.append(folder)
            listings[folder] = Listing([], [])
        return listings[folder]

    for file in (file for page in _pages(root) for file in _objects(split(root)[0], page)):
        folder, _, name = file.uri.rpartition("/")
        listing_of(folder).files.extend([file] if name else [])  # an object without a name marks a folder
    return listings


def read_range(uri: str, start: int, end: int) -> bytes:
    return cast(bytes, _filesystem().cat_file(uri, start=start, end=end))


def has_upload(uri: str, ticket: Ticket) -> bool:
    try:
        call("list_parts", uri, UploadId=ticket[0], MaxParts=1)
    except FileNotFoundError:
        return False
    except PermissionError:  # then only completing it can tell
        pass
    return True


class S3Reader(io.RawIOBase):
    """A small object takes one request: its size is asked for only if the first answer does not show it."""

    def __init__(self, uri: str) -> None:
        self._uri, self._position, self._is_unread = uri, 0, True
        self._whole: bytes | None = None

    @functools.cached_property
    def _size_bytes(self) -> int:
        if self._whole is not None:
            return len(self._whole)
        if info := S3Backend().stat(self._uri):
            return info.size_bytes
        raise FileNotFoundError(self._uri)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._size_bytes if whence == io.SEEK_END else (0, self._position)[whence])
        return self._position

    def _read_start(self, size_bytes: int) -> bytes:
        asked_bytes = max(size_bytes, FIRST_READ_BYTES)
        try:
            data = read_range(self._uri, 0, asked_bytes)
        except OSError as error:
            if http_status(error) != 416:  # an empty object has no range
                raise
            data = b""
        self._whole = data if len(data) < asked_bytes else None
        return data[:size_bytes]

    def _read(self, size_bytes: int) -> bytes:
        is_first, self._is_unread = self._is_unread, False
        if is_first and not self._position:
            return self._read_start(size_bytes)
        # Some stores answer a range that ends too late with the whole object, which is right only from its start.
        start, end = self._position, min(self._position + size_bytes, self._size_bytes)
        if self._whole is not None:
            return self._whole[start:end]
        return read_range(self._uri, start, end) if start < end else b""

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        data = self._read(len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def part_bytes(parts_sent: int) -> int:
    doublings = max(0, (parts_sent - EQUAL_PARTS) // PARTS_PER_DOUBLING + 1)
    return min(FIRST_PART_BYTES << doublings, MAX_PART_BYTES // 2)


class S3Upload:
    def __init__(self, uri: str, durable: bool) -> None:
        self._uri, self._durable = uri, durable
        self._buffer = bytearray()
        self._upload_id = ""
        self._etags: list[str] = []
        self.version = ""

    def write(self, data: bytes | memoryview) -> None:
        self._buffer += data
        while len(self._buffer) >= (size_bytes := part_bytes(len(self._etags))):
            self._send_part(size_bytes)

    def _send_part(self, size_bytes: int) -> None:
        self._upload_id = self._upload_id or call("create_multipart_upload", self._uri)["UploadId"]
        # One large write is not copied again for each of its parts: a bytearray drops its start in place.
        body, number = self._buffer[:size_bytes], len(self._etags) + 1
        del self._buffer[:size_bytes]
        part = call("upload_part", self._uri, UploadId=self._upload_id, PartNumber=number, Body=body)
        self._etags.append(part["ETag"])

    def finish(self) -> Ticket:
        if not self._upload_id and not self._durable:
            # No journal will name this file, so it may appear at once, in one request.
            self.version = call("put_object", self._uri, Body=self._buffer).get("ETag", "")
            self._buffer = bytearray()
            return []
        if self._buffer or not self._etags:
            self._send_part(len(self._buffer))
        return [self._upload_id, *self._etags]

    def abort(self) -> None:
        if self._upload_id:
            with suppress(*ERRORS):  # the next owner of the output abandons it
                call("abort_multipart_upload", self._uri, UploadId=self._upload_id)


class S3Backend:
    def stat(self, uri: str) -> FileInfo | None:
        if not split(uri)[1]:
            return None
        try:
            head = call("head_object", uri)
        except FileNotFoundError:
            return None
        except OSError as error:
            if http_status(error) in (400, 403):  # the answer to a HEAD has no body that could say why
                read_range(uri, 0, 1)
            raise
        return _describe(uri, head["ContentLength"], head)

    def list_folder(self, uri: str) -> Listing:
        bucket, listing = split(uri)[0], Listing([], [])
        for page in _pages(uri, Delimiter="/"):
            prefixes = (folder["Prefix"].removesuffix("/") for folder in page.get("CommonPrefixes", []))
            listing.folders.extend(f"s3://{bucket}/{prefix}" for prefix in prefixes)
            listing.files.extend(file for file in _objects(bucket, page) if not file.uri.endswith("/"))
        return listing

    def open(self, uri: str) -> BinaryIO:
        return cast(BinaryIO, S3Reader(uri))

    def read_bytes(self, uri: str) -> bytes:
        return cast(bytes, _filesystem().cat_file(uri, max_concurrency=1))

    def begin(self, uri: str, scratch: str, durable: bool) -> S3Upload:
        return S3Upload(uri, durable)

    def commit(self, uri: str, scratch: str, ticket: Ticket) -> None:
        if ticket:
            upload_id, *etags = ticket
            parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
            call("complete_multipart_upload", uri, UploadId=upload_id, MultipartUpload={"Parts": parts})

    def abandon_uploads(self, prefix: str, exact: bool) -> None:
        bucket, key = split(prefix)
        with suppress(PermissionError, FileNotFoundError):  # a bucket's own expiry rule is then the only way
            # MinIO takes only a whole key as the prefix.
            where = {"Prefix": key} if exact else {"KeyMarker": key}
            while True:
                page = _filesystem().call_s3("list_multipart_uploads", Bucket=bucket, **where)
                for upload in page.get("Uploads", []):
                    if upload["Key"] == key or (not exact and upload["Key"].startswith(key)):
                        with suppress(FileNotFoundError):
                            unfinished = f"s3://{bucket}/{upload['Key']}"
                            call("abort_multipart_upload", unfinished, UploadId=upload["UploadId"])
                if not (page.get("IsTruncated") and page["NextKeyMarker"].startswith(key)):
                    return
                where |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def remove(self, uri: str) -> None:
        call("delete_object", uri)
