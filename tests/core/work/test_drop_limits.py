"""Once 20 rows are dropped, the limit holds for the run, for each source and for each file."""

import pytest

from feedmill.core.errors import InputError
from support.corpus import BERT, tokenize
from support.files import jsonl, put
from support.records import records, table

DROPS_EMPTY = {"handler_name": "GeneralPretrainHandler"}


def test_a_small_run_may_drop_nineteen_rows_but_not_twenty():
    put("in.jsonl", ["a"] + [""] * 19)
    assert tokenize(**DROPS_EMPTY).rows.written == 1
    put("in.jsonl", ["a"] + [""] * 20)
    with pytest.raises(InputError, match=r"Only 1 of 21 records are left.*max_dropped"):
        tokenize(**DROPS_EMPTY)
    assert tokenize(**DROPS_EMPTY, max_dropped=1).rows.dropped == {"empty_text": 20}


@pytest.mark.parametrize(("lost", "settings"), [(jsonl([""]), DROPS_EMPTY), (b"broken\n", {"max_malformed": 100})])
def test_one_lost_file_among_five_fails_the_run(lost, settings):
    for name in "abde":
        put(f"in/{name}.jsonl", ["a"] * 500)
    put("in/c.jsonl", jsonl(["a"]) + lost * 30)
    with pytest.raises(InputError, match=r"c\.jsonl, line 2.*Only 1 of 31 records of .*c\.jsonl.*max_dropped=1"):
        tokenize(input="in", **settings)
    assert tokenize(input="in", max_dropped=1, **settings).rows.written == 2001


@pytest.mark.parametrize("merge", [True, False])
def test_a_source_that_loses_too_much_does_not_keep_its_weight(merge):
    sources = [{"name": "web", "input": put("a.jsonl", ["a"] * 2000)}, {"name": "code", "input": "b.jsonl"}]
    put("b.jsonl", ["a", ""] * 30)
    with pytest.raises(InputError, match="Only 30 of 60 records of the source code"):
        tokenize(sources=sources, merge=merge, **DROPS_EMPTY)
    assert tokenize(sources=sources, merge=merge, max_dropped=0.5, **DROPS_EMPTY).rows.written == 2030


@pytest.mark.parametrize("settings", [{}, {"tokenizer": BERT}], ids=["without ids", "with special ids"])
def test_empty_documents_count_toward_the_limit(settings):
    put("in.jsonl", ["a"] + [""] * 5000)
    with pytest.raises(InputError, match=r"texts are empty.*Only 1 of 5,001"):
        tokenize(**settings)
    assert tokenize(max_dropped=1, **settings).rows.written == 5001


def test_a_table_that_is_too_short_for_one_record_is_not_lost_in_silence():
    table("in/a.csv", "city", *"x" * 1000), table("in/b.csv", "city", *"y" * 49)
    with pytest.raises(InputError, match=r"49 of 49 rows of .*b\.csv would be left over"):
        records({"city": "categorical"}, train="in", rows_per_record=50)


def test_skipping_is_not_advised_for_a_fault_that_every_row_has():
    put("in.jsonl", [{"content": "a"}] * 3)
    with pytest.raises(InputError, match="json_keys") as raised:
        tokenize()
    assert "max_malformed" not in str(raised.value)
