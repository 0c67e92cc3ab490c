"""Whatever is written comes back, and any other input gives a result or an InputError."""

import csv
import gzip
import io
import json
import os
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardviz import InputError
from shardviz.io import as_ids, open_rows
from tests.io.reading import cells, read

sweep = settings(
    max_examples=int(os.environ.get("SHARDVIZ_TEST_CASES", 100)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
IDS = st.integers(0, 2**64 - 1) | st.integers(0, 300)
NOTES = st.text(' ,;"\n\t#|aé1', max_size=6)


@sweep
@given(
    rows=st.lists(st.tuples(IDS, IDS | st.none(), NOTES), min_size=1, max_size=25),
    sep=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    parts=st.integers(1, 5),
)
def test_what_the_csv_module_writes_comes_back(
    rows, sep, quoting, line_end, encoding, parts, write, small_blocks
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=sep, quoting=quoting, lineterminator=line_end)
    writer.writerows([("src", "dst", "note"), *rows])
    found = read(write(text.getvalue().encode(encoding)), ["src", "dst"], parts)
    assert found == {"src": [row[0] for row in rows], "dst": [row[1] for row in rows]}


def result_or_input_error(path):
    """If the whole can be read, the ranks' parts hold as many ids."""
    with suppress(InputError):
        rows = open_rows(path)
        for name in dict.fromkeys([*rows.id_columns(), *rows.columns]):
            with suppress(InputError):
                column = rows.select([name])
                whole = column.read()[name]
                parts = [column.part(index, 2).read()[name] for index in range(2)]
                assert sum(len(part.values) for part in parts) == len(whole.values)
                assert sum(part.rows for part in parts) == whole.rows == column.count()


PIECES = [*',;\t |"\n\n\n\r#%[]{}:=-.e\0\x1a\x1e\x1f\ufeffé', "::", "\r\n", "sep=", "id", "src"]
PIECES += ["1", "23", "1.0", "1e5", "68fd1e64", "NA", "9" * 20, '{"id":', "}\n", "1,2\n", "a b\n"]


@sweep
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join) | st.binary(max_size=60))
def test_any_text(write, small_blocks, content):
    result_or_input_error(write(content))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("id"), inner),
    max_leaves=4,
)


@sweep
@given(st.lists(st.dictionaries(st.sampled_from(["id", "a", ""]), JSON), max_size=6))
def test_any_json_lines(write, small_blocks, records):
    result_or_input_error(write("\n".join(map(json.dumps, records))))


TABLE = pa.table({"id": range(40), "tags": [["a", "b"], None] * 20})
SAVERS = {
    "parquet": lambda file: pq.write_table(TABLE, file, row_group_size=25),
    "feather": lambda file: pyarrow.feather.write_feather(TABLE, file, "uncompressed"),
    "npy": lambda file: np.save(file, np.arange(12).reshape(2, 6)),
    "npz": lambda file: np.savez_compressed(file, id=np.arange(40)),
    "pt": lambda file: torch.save({"id": torch.arange(4)}, file),
    "gzip": lambda file: file.write(gzip.compress(b"id\n" + b"12\n" * 40, mtime=0)),
}


@pytest.mark.parametrize("kind", SAVERS)
@settings(sweep, max_examples=sweep.max_examples // 2)
@given(random=st.randoms(use_true_random=True))
def test_any_damage(kind, write, random):
    file = io.BytesIO()
    SAVERS[kind](file)
    data = bytearray(file.getvalue())
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.randrange(256)
    end = random.randrange(len(data)) if random.random() < 0.1 else len(data)
    result_or_input_error(write(bytes(data[:end])))


@sweep
@given(st.lists(JSON, max_size=5))
def test_any_list_gives_its_own_ids_or_an_input_error(values):
    with suppress(InputError):
        rows = [value if isinstance(value, list) else [value] for value in values]
        expected = [[item for item in row if item is not None and item == item] for row in rows]
        found = cells(as_ids(values))
        wrap = lambda item: item if isinstance(item, str) else int(item) % 2**64  # noqa: E731
        assert [[*map(wrap, row)] for row in found] == [[*map(wrap, row)] for row in expected]
