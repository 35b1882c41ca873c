"""Each request's latencies, and `request.csv`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from feedmill.core.arrays import Array
from feedmill.core.errors import InputError
from feedmill.core.storage import Write
from feedmill.profiling.text_columns import batches, write_csv
from feedmill.serving import vocabulary as names
from feedmill.serving.cells import dates, milliseconds
from feedmill.serving.events import Events

NEVER = -1


@dataclass(frozen=True)
class Requests:
    """Columns by a request's code. What is unknown is NaN, or `NEVER` for a point in time."""

    listed: Array
    """The codes that get a row, in order of arrival."""
    arrival_ns: Array
    end_ns: Array
    is_finished: Array
    is_repeated: Array
    """Its id came to one process more than once, so its figures mix several calls."""
    is_handed_on: Array
    """Its id came to several processes."""
    prompt_tokens: Array
    reply_tokens: Array
    total_ns: Array
    first_token_ns: Array
    token_ns: Array
    """For each output token after the first."""
    wait_ns: Array
    waits: Array
    """Three rows, with each stay in a queue: the request's code, the stay's start and its end."""
    preemptions: Array
    cache_hit_rate: Array


def _reduce(function: np.ufunc, groups: Array, values: Array, size: int, start: float) -> Array:
    result = np.full(size, start, np.result_type(values, start))
    function.at(result, groups, values)
    return result


class _Measurer:
    def __init__(self, events: Events) -> None:
        self._events, self._request_of = events, events.ids.request_of
        self._raw_ids, self._requests = len(events.ids.raw_ids), len(events.ids.rids)
        self._streams = np.where(events.name.among(names.RESPONSE), events.numbers("stream"), np.nan)
        self._ends_early = events.name.among(names.ENDED_IN_PREFILL) & (events.numbers("replyTokenSize=") >= 0)

    def _first(self, rows: Array, values: Array, absent: float, by_raw_id: bool = False) -> Array:
        """The value of the first of these events that names each request."""
        rows, raw = self._events.mentions(rows)
        groups, size = (raw, self._raw_ids) if by_raw_id else (self._request_of[raw], self._requests)
        firsts = _reduce(np.minimum, groups, rows, size, len(values))
        return np.where(firsts < len(values), values.take(firsts, mode="clip"), absent)

    def _first_number(self, key: str, among: Array | bool = True, by_raw_id: bool = False) -> Array:
        values = self._events.numbers(key)
        return self._first(np.flatnonzero((values >= 0) & among), values, np.nan, by_raw_id)

    def _times_named(self, *event_names: str) -> Array:
        """By raw id."""
        return np.bincount(self._events.mentions(self._events.named(*event_names))[1], minlength=self._raw_ids)

    def _largest(self, by_raw_id: Array) -> Array:
        return _reduce(np.fmax, self._request_of, by_raw_id, self._requests, np.nan)

    def _total(self, groups: Array, values: Array, size: int) -> Array:
        """NaN for a group without a value."""
        groups, values = groups[~np.isnan(values)], values[~np.isnan(values)]
        return np.where(np.bincount(groups, minlength=size) > 0, np.bincount(groups, values, size), np.nan)

    def _waits(self) -> tuple[Array, Array, Array]:
        """Each request's whole wait, each stay in a queue, and each request's preemptions."""
        events, queues = self._events, self._events.queues()
        is_waiting, is_scheduling = queues.among(*names.WAITING_QUEUES), events.name.among(*names.SCHEDULING)
        enters = events.name.among("Enqueue") & is_waiting
        rows, raw = events.mentions(np.flatnonzero(enters | is_scheduling | events.name.among("Dequeue") & is_waiting))
        order = np.lexsort((events.end_ns[rows], raw))
        rows, raw = rows[order], raw[order]
        follows = np.append(False, raw[1:] == raw[:-1])[: len(raw)]
        was_waiting = follows & np.roll(enters[rows], 1)
        opens, closes = np.flatnonzero(enters[rows] & ~was_waiting), np.flatnonzero(~enters[rows] & was_waiting)
        opened_ns, closed_ns = (
            events.end_ns[rows[opens[np.searchsorted(opens, closes) - 1]]],
            events.end_ns[rows[closes]],
        )
        whole = self._largest(self._total(raw[closes], (closed_ns - opened_ns).astype(float), self._raw_ids))
        stays = np.stack([self._request_of[raw[closes]], opened_ns, closed_ns])
        # Back to waiting in the process that has just run it. Another process is the next stage of its way.
        before = rows[opens - 1]
        is_preempted = follows[opens] & is_scheduling[before] & (events.profile[before] == events.profile[rows[opens]])
        swapped = events.mentions(np.flatnonzero(events.name.among("Enqueue") & queues.among("swapped")))[1]
        preempted = self._request_of[np.append(raw[opens[is_preempted]], swapped)]
        return whole, stays, np.bincount(preempted, minlength=self._requests)

    def _arrivals(self) -> tuple[Array, Array]:
        """For each request, whether it came to one process again, and whether it came to several."""
        events, size = self._events, self._requests
        rows, raw = events.mentions(events.named(names.ARRIVAL))
        codes, captures = self._request_of[raw], np.searchsorted(events.pauses_ns[:, 1], events.start_ns[rows], "right")
        if len(reused := np.flatnonzero(captures < _reduce(np.maximum, codes, captures, size, 0)[codes])):
            ends = rows[codes == codes[reused[0]]][[0, -1]]
            first, last = (events.profiles[events.profile[row]].name for row in ends)
            raise InputError(
                f"{first} and {last} are of different captures, and both have a request "
                f"{events.ids.rids[codes[reused[0]]]}. Set input to the folder of one capture."
            )
        distinct, times = np.unique([codes, events.host[rows], events.numbers("pid", rows)], axis=1, return_counts=True)
        return np.isin(np.arange(size), distinct[0, times > 1]), np.bincount(distinct[0], minlength=size) > 1

    def _finished(self, end_ns: Array) -> Array:
        events, flags = self._events, self._events.numbers("endFlag")
        is_last = events.name.among(*names.FINISHING) | events.name.among(names.SENDING) & (flags > 0)
        is_last = is_last & ~(self._streams > 0) | self._ends_early
        if (
            not is_last.any() and np.isnan(flags).all() and np.isnan(self._streams).all()
        ):  # this server does not mark a reply's end
            return np.asarray(end_ns != NEVER)
        has_ended = np.bincount(events.mentions(np.flatnonzero(is_last))[1], minlength=self._raw_ids) > 0
        matches = map(events.ids.matches.get, events.ids.raw_ids)
        is_child = np.array([match is not None and match.rule == "child" for match in matches], bool)
        return np.asarray((self._largest(has_ended) > 0) & (self._largest(is_child & ~has_ended) == 0))

    def _listed(self, arrival_ns: Array) -> Array:
        events, is_listed = self._events, np.zeros(self._requests, bool)
        rows = np.flatnonzero(~events.domain.among(*names.DOMAINS_WITHOUT_REQUESTS) & ~events.name.among(names.FORWARD))
        for part in batches(len(rows)):
            is_listed[self._request_of[events.raw_ids(rows[part]).values.unique()]] = True
        codes = np.flatnonzero(is_listed)
        return codes[np.lexsort((arrival_ns[codes], arrival_ns[codes] == NEVER))]

    def measure(self) -> Requests:
        events = self._events
        arrival_ns = self._first(events.named(names.ARRIVAL), events.start_ns, NEVER)
        rows, raw = events.mentions(
            np.flatnonzero(events.name.among(*names.FINISHING, names.SENDING, names.TOKEN_STEP) | self._ends_early)
        )
        end_ns = _reduce(np.maximum, self._request_of[raw], events.end_ns[rows], self._requests, NEVER)
        delivering = (names.DETOKENIZING, [names.SENDING])
        first_at_ns = np.maximum(*(self._first(events.named(*each), events.end_ns, NEVER) for each in delivering))
        first_at_ns = np.maximum(first_at_ns, self._first(np.flatnonzero(self._streams >= 0), events.end_ns, NEVER))
        total_ns, first_token_ns = (
            np.where((arrival_ns == NEVER) | (at_ns == NEVER), np.nan, at_ns - arrival_ns)
            for at_ns in (end_ns, first_at_ns)
        )
        steps = self._times_named(names.TOKEN_STEP)
        # A server that only prefills states one token, and the one that decodes the rest.
        stated = (
            self._first_number("replyTokenSize=", each, by_raw_id=True)
            for each in (self._ends_early, ~self._ends_early)
        )
        replies = np.where(steps > 0, steps, np.fmax(*stated))
        detokenized, sent = (self._largest(self._times_named(*each)) for each in delivering)
        # A reply that is delivered in one piece says nothing of the time between its tokens.
        is_streamed = (np.where(detokenized > 0, detokenized, sent) > 1) & ((longest := self._largest(replies)) > 1)
        is_streamed &= self._first_number("stream", self._streams >= 0) != 0
        is_repeated, is_handed_on = self._arrivals()
        wait_ns, waits, preemptions = self._waits()
        return Requests(
            listed=self._listed(arrival_ns),
            arrival_ns=arrival_ns,
            end_ns=end_ns,
            is_finished=self._finished(end_ns),
            is_repeated=is_repeated,
            is_handed_on=is_handed_on,
            prompt_tokens=self._first_number("recvTokenSize="),
            reply_tokens=self._total(self._request_of, replies, self._requests),
            total_ns=total_ns,
            first_token_ns=first_token_ns,
            token_ns=(total_ns - first_token_ns) / np.where(is_streamed, longest - 1, np.nan),
            wait_ns=wait_ns,
            waits=waits,
            preemptions=preemptions,
            cache_hit_rate=self._first_number("hitCache", events.name.among(names.CACHE_HIT)),
        )


def measure_requests(events: Events) -> Requests:
    return _Measurer(events).measure()


def write_requests(events: Events, requests: Requests, write: Write) -> None:
    codes = requests.listed
    arrivals = pa.array(requests.arrival_ns[codes], mask=requests.arrival_ns[codes] == NEVER)
    columns = {
        "http_rid": pa.array(events.ids.rids, pa.large_string()).take(codes),
        "start_datetime": dates(arrivals),
        "recv_token_size": requests.prompt_tokens[codes],
        "reply_token_size": requests.reply_tokens[codes],
        "execution_time(ms)": milliseconds(requests.total_ns[codes]),
        "queue_wait_time(ms)": milliseconds(requests.wait_ns[codes]),
        "first_token_latency(ms)": milliseconds(requests.first_token_ns[codes]),
        "cache_hit_rate": requests.cache_hit_rate[codes],
        "start_time(ms)": milliseconds(arrivals),
    }
    write_csv(write, columns, [columns.values()])


def write_id_map(events: Events, write: Write) -> None:
    rows = [(raw_id, *match) for raw_id, match in events.ids.matches.items()]
    write_csv(write, ("raw_id", "rid", "rule"), [zip(*rows, strict=True)] if rows else [])
