"""How other S3 stores are reported to differ from Amazon's. Each habit may answer a request, or change it."""

from collections import defaultdict
from urllib.parse import parse_qsl

from support.s3_server import refusal

HOST = "store.localhost"


def buckets_in_the_host_name(environ):
    """Huawei OBS."""
    bucket, _, rest = environ["HTTP_HOST"].partition(".")
    if not rest.startswith(HOST):
        return refusal(404, "NoSuchKey")
    environ["HTTP_HOST"] = "127.0.0.1"
    for name in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
        environ[name] = f"/{bucket}{environ[name]}"
    return None


def no_trailing_checksums(environ):
    """Huawei OBS, Alibaba OSS and Volcengine TOS."""
    return refusal(400, "InvalidArgument") if "HTTP_X_AMZ_TRAILER" in environ else None


def equal_parts():
    """Cloudflare R2."""
    sizes = defaultdict(dict)

    def habit(environ):
        query = dict(parse_qsl(environ["QUERY_STRING"]))
        if "partNumber" in query:
            first, last = map(int, environ.get("HTTP_X_AMZ_COPY_SOURCE_RANGE", "bytes=1-0")[6:].split("-"))
            sizes[query["uploadId"]][int(query["partNumber"])] = last + 1 - first or int(environ["CONTENT_LENGTH"])
        elif environ["REQUEST_METHOD"] == "POST" and "uploadId" in query:
            *others, last = (size for _, size in sorted(sizes[query["uploadId"]].items()))
            if len(set(others)) > 1 or last > min(others, default=last):
                return refusal(400, "InvalidPart")
        return None

    return habit


def unquoted_if_match(environ):
    """Ceph and DigitalOcean Spaces."""
    if environ["REQUEST_METHOD"] == "PUT" and (etag := environ.get("HTTP_IF_MATCH")):
        if etag.startswith('"'):
            return refusal(412, "PreconditionFailed")
        environ["HTTP_IF_MATCH"] = f'"{etag}"'
    return None


def conditions_refused(environ):
    """Alibaba OSS."""
    return refusal(501, "NotImplemented") if environ.keys() & {"HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"} else None


def ignoring(*headers):
    def habit(environ):
        for header in headers:
            environ.pop(header, None)

    return habit


def if_match_never_holds(environ):
    return refusal(412, "PreconditionFailed") if "HTTP_IF_MATCH" in environ else None
