"""What TensorFlow's files are made of: protobuf fields, and masked CRC32Cs."""

from collections.abc import Iterator
from typing import Any

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5


def mask_crc(crc: Any) -> Any:
    """Of one CRC, or of an int64 array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("a varint does not end")


def read_fields(data: bytes, wanted: int | None = None) -> Iterator[tuple[int, bytes]]:
    """A protobuf message's fields, each as its number and its bytes."""
    at = 0
    while at < len(data):
        tag, start = read_varint(data, at)
        if (kind := tag & 7) == DELIMITED:
            size, start = read_varint(data, start)
            at = start + size
        else:
            at = read_varint(data, start)[1] if kind == VARINT else start + {FIXED_64: 8, FIXED_32: 4}[kind]
        if at > len(data):
            raise ValueError("a field runs past its message")
        if wanted in (None, tag >> 3):
            yield tag >> 3, data[start:at]
