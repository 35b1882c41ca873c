import pytest

from feedmill.core.job import JobConfig
from feedmill.core.work.workers import Workload, choose_execution, map_in_order


@pytest.mark.parametrize(
    ("settings", "subsets", "python_seconds", "native_seconds", "runner"),
    [
        ({}, 50, 10, 1000, "threads"),
        ({}, 50, 1000, 10, "processes"),
        ({}, 50, 3, 0, "threads"),
        ({}, 1, 1000, 0, "threads"),
        ({"runner": "processes"}, 2, 0, 0, "processes"),
        ({"runner": "processes"}, 0, 0, 0, "threads"),
        ({"dask_address": "tcp://scheduler:8786"}, 2, 0, 0, "dask"),
    ],
)
def test_processes_are_chosen_where_they_pay(settings, subsets, python_seconds, native_seconds, runner, monkeypatch):
    monkeypatch.setattr("feedmill.core.work.workers.usable_cores", lambda: 8)
    work = Workload(subsets=subsets, python_seconds=python_seconds, native_seconds=native_seconds)
    assert choose_execution(JobConfig(**settings), work).runner == runner


def test_mapping_keeps_the_order_and_reads_only_a_little_ahead():
    items = iter(range(100))
    results = map_in_order(str, items, threads=2)
    assert [next(results) for _ in range(3)] == ["0", "1", "2"]
    assert next(items) <= 6
