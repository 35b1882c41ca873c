"""Which tokens of a sample lie in its trained text."""

from contextlib import suppress
from itertools import accumulate
from typing import AnyStr

import numpy as np

from feedmill.core.reading.reasons import Reject, RejectError
from feedmill.corpus.chat.samples import Rendered
from feedmill.corpus.chat.spans import unknown_spans
from feedmill.corpus.ragged import Flags, Integers, Ragged, sum_groups
from feedmill.corpus.tokenizer.encoder import Encoder


def _by_offsets(text: AnyStr, segments: list[AnyStr], starts: Integers, ends: Integers) -> Flags:
    """For text in which a token crosses a span's edge, as in "Answer:" + " yes". Only whitespace may cross."""
    is_trained, edges = np.zeros(len(ends), bool), list(accumulate(map(len, segments)))
    for start, end in zip(edges[::2], edges[1::2], strict=False):
        if not len(inside := np.flatnonzero((ends > start) & (starts < end))):
            raise unknown_spans("an answer gives no token")
        if text[starts[inside[0]] : start].strip() or text[end : ends[inside[-1]]].strip():
            raise unknown_spans("one token holds both a part of an answer and text around it")
        is_trained[inside] = True
    return is_trained


def _one_by_one(sample: Rendered, token_bytes: Integers | None, encoder: Encoder) -> Flags:
    if token_bytes is not None and token_bytes.sum() == len(data := sample.text.encode()):
        ends = np.cumsum(token_bytes)
        with suppress(RejectError):  # bytes know fewer blanks than characters do
            return _by_offsets(data, [each.encode() for each in sample.segments], ends - token_bytes, ends)
    if (offsets := encoder.offsets(sample.text)) is None:
        raise unknown_spans("the tokenizer cannot say where its tokens lie")
    return _by_offsets(sample.text, sample.segments, *offsets.T)


def trained_tokens(samples: list[Rendered], ids: Ragged, encoder: Encoder, rejects: dict[int, Reject]) -> Flags:
    """Where tokens spell out the text byte for byte, their lengths say where they lie. It adds to `rejects`."""
    token_bytes, is_trained = encoder.token_bytes(ids), np.zeros(len(ids.ids), bool)
    doubtful = np.ones(len(samples), bool)
    if token_bytes is not None and len(token_bytes):
        sizes = np.array([len(sample.segments) for sample in samples])
        segments = (segment for sample in samples for segment in sample.segments)
        lengths = np.fromiter((len(each) if each.isascii() else len(each.encode()) for each in segments), np.int64)
        # Each sample's segments are measured from its own first token, so that one misfit spoils no other.
        token_edges, owners = (
            np.append(0, np.cumsum(token_bytes, dtype=np.int64)),
            np.repeat(np.arange(len(sizes)), sizes),
        )
        first_segments, ends = np.cumsum(sizes) - sizes, np.cumsum(lengths)
        ends += (token_edges[ids.starts] - (ends - lengths)[first_segments])[owners]
        cuts = np.minimum(np.searchsorted(token_edges, ends), ids.ends[owners])
        cuts[first_segments + sizes - 1] = ids.ends
        doubtful = sum_groups(token_edges[cuts] != ends, sizes) > 0
        is_trained = np.repeat((np.arange(len(cuts)) - first_segments[owners]) % 2 == 1, np.diff(cuts, prepend=0))
    is_changed = np.array([not encoder.keeps_bytes_of(sample.text) for sample in samples])
    slices = ids.slices()
    for at in np.flatnonzero(doubtful | is_changed).tolist():
        try:
            own_bytes = None if token_bytes is None or is_changed[at] else token_bytes[slices[at]]
            is_trained[slices[at]] = _one_by_one(samples[at], own_bytes, encoder)
        except RejectError as error:
            rejects[at] = error.reject
    return is_trained
