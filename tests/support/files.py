import json

from feedmill.core import storage


def jsonl(records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records).encode()


def put(path, content):
    """Write bytes, or records as JSON Lines, locally or to S3."""
    storage.write_bytes(storage.absolute(str(path)), content if isinstance(content, bytes) else jsonl(content))
    return str(path)
