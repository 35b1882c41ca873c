"""S3 and servers that speak it, through s3fs.

Writes are our own multipart uploads: s3fs's file objects publish what they hold when an error or the
garbage collector closes them, and cannot be completed by another process.
"""

import functools
import io
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import botocore.exceptions as boto
from s3fs import S3FileSystem
from s3fs.core import S3_RETRYABLE_ERRORS

from feedmill.errors import FeedmillError, MissingFileError, StorageError, TransientStorageError, first_line
from feedmill.storage.base import FileInfo, Listing, Ticket

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

FIRST_PART_BYTES = 16 * 2**20
MAX_PART_BYTES = 5 * 2**30
# Parts double in size this often, so that S3's 10,000 parts hold 9 TB. A write may overshoot a part's size.
PARTS_PER_DOUBLING = 1000
READ_TIMEOUT_SECONDS = 60

ERRORS = (OSError, boto.BotoCoreError, boto.ClientError, *S3_RETRYABLE_ERRORS)
TRANSIENT_ERRORS = (boto.ConnectionError, boto.IncompleteReadError, ConnectionError, *S3_RETRYABLE_ERRORS)


@functools.cache
def _filesystem() -> S3FileSystem:
    filesystem = S3FileSystem(
        use_listings_cache=False,
        skip_instance_cache=True,
        config_kwargs={
            "retries": {"mode": "standard", "total_max_attempts": 3},
            "read_timeout": READ_TIMEOUT_SECONDS,
            "max_pool_connections": 32,
        },
    )
    # botocore and our tasks both retry; a third layer would make an outage take many minutes to report.
    filesystem.retries = 1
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


def explain(uri: str, error: BaseException) -> FeedmillError:
    status, code = http_status(error), _response(error).get("Error", {}).get("Code")
    if code == "NoSuchBucket":
        return StorageError(f"{uri}: there is no such bucket. Check its name, and AWS_ENDPOINT_URL.")
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{uri}: no such object. Check the path.")
    if status in (401, 403) or isinstance(error, PermissionError | boto.NoCredentialsError):
        return StorageError(
            f"{uri}: access is refused ({first_line(error)}). "
            "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy."
        )
    is_busy = status in (408, 429, 500, 502, 503, 504) or code == "RequestTimeout"
    if is_busy or (not status and isinstance(error, TRANSIENT_ERRORS)):
        return TransientStorageError(f"{uri}: storage is unreachable ({first_line(error)}). Try again later.")
    return StorageError(f"{uri}: storage refused the request ({first_line(error)}). Check the path.")


def _describe(uri: str, size_bytes: int, entry: dict[str, Any]) -> FileInfo:
    return FileInfo(uri, size_bytes, entry["ETag"], changed_ns=int(entry["LastModified"].timestamp() * 1e9))


def read_range(file: FileInfo, start: int, end: int) -> bytes:
    return cast(bytes, _filesystem().cat_file(file.uri, start=start, end=end))


def has_upload(uri: str, ticket: Ticket) -> bool:
    try:
        call("list_parts", uri, UploadId=ticket[0], MaxParts=1)
    except FileNotFoundError:
        return False
    except PermissionError:  # then only completing it can tell
        pass
    return True


class S3Reader(io.RawIOBase):
    def __init__(self, info: FileInfo) -> None:
        self._info, self._position = info, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._info.size_bytes)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer).cast("B")
        end = min(self._position + len(target), self._info.size_bytes)
        if end <= self._position:
            return 0
        data = read_range(self._info, self._position, end)
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


class S3Upload:
    def __init__(self, uri: str, durable: bool) -> None:
        self._uri, self._durable = uri, durable
        self._buffer = bytearray()
        self._upload_id = ""
        self._etags: list[str] = []

    def write(self, data: bytes | memoryview) -> None:
        self._buffer += data
        if len(self._buffer) >= min(FIRST_PART_BYTES << len(self._etags) // PARTS_PER_DOUBLING, MAX_PART_BYTES // 2):
            self._send_part()

    def _send_part(self) -> None:
        self._upload_id = self._upload_id or call("create_multipart_upload", self._uri)["UploadId"]
        number = len(self._etags) + 1
        part = call("upload_part", self._uri, UploadId=self._upload_id, PartNumber=number, Body=self._buffer)
        self._etags.append(part["ETag"])
        self._buffer = bytearray()

    def finish(self) -> Ticket:
        if not self._upload_id and not self._durable:
            # No journal will name this file, so it may appear at once, in one request.
            call("put_object", self._uri, Body=self._buffer)
            self._buffer = bytearray()
            return []
        if self._buffer or not self._etags:
            self._send_part()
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
        return _describe(uri, head["ContentLength"], head)

    def list_folder(self, uri: str) -> Listing:
        bucket, key = split(uri)
        request = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", "Delimiter": "/"}
        listing = Listing([], [])
        while True:
            page = _filesystem().call_s3("list_objects_v2", **request)
            listing.folders.extend(
                f"s3://{bucket}/{folder['Prefix'].removesuffix('/')}" for folder in page.get("CommonPrefixes", [])
            )
            listing.files.extend(
                _describe(f"s3://{bucket}/{file['Key']}", file["Size"], file)
                for file in page.get("Contents", [])
                if not file["Key"].endswith("/")
            )
            if not page.get("IsTruncated"):
                return listing
            request["ContinuationToken"] = page["NextContinuationToken"]

    def open(self, uri: str) -> BinaryIO:
        if info := self.stat(uri):
            return cast(BinaryIO, S3Reader(info))
        raise FileNotFoundError(uri)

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
                            call(
                                "abort_multipart_upload", f"s3://{bucket}/{upload['Key']}", UploadId=upload["UploadId"]
                            )
                if not (page.get("IsTruncated") and page["NextKeyMarker"].startswith(key)):
                    return
                where |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def remove(self, uri: str) -> None:
        call("delete_object", uri)
