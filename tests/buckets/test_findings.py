"""Each cause of an uneven load is named, with its evidence, and no other."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from shardviz.buckets import Table, analyze

EVEN = np.random.default_rng(0).permutation(4000)
TABLE = Table("t", 4000)
UNEVEN = Table("t", 4000, kind="virtual", buckets=10)


@pytest.mark.parametrize(
    ("data", "tables", "expected"),
    [
        (EVEN, TABLE, {}),
        (
            EVEN,
            Table("t", 2**50, kind="virtual", buckets=64),
            {"crowded-ids": "4,000 of t's 4,000 ids (100%): the largest id is 3,999"},
        ),
        (np.append(EVEN % 1000, 3999), TABLE, {"crowded-ids": "rows 0 to 999, 25% of all"}),
        (
            4000 + 4 * EVEN,
            TABLE,
            {"stride": "4,000 out-of-range ids reach rank 0", "out-of-range": "id % 4 as id // 4"},
        ),
        (8 * EVEN, Table("t", 0, kind="managed", buckets=8), {"stride": "routes by id % 8"}),
        (EVEN + 1, TABLE, {"out-of-range": "past the end of the shard, where FBGEMM's bounds"}),
        (EVEN + 1, replace(UNEVEN, buckets=8), {"out-of-range": "may be another id's row"}),
        (np.append(EVEN, -1), TABLE, {"out-of-range": "1 id of t (0.025%, 1 negative) is outside"}),
        (
            np.append(EVEN, [2500] * 3999),
            TABLE,
            {"hot-id": "Id 2500 of t is looked up 4,000 times on rank 2"},
        ),
        (np.append(EVEN, [7] * 499), TABLE, {"popular-ids": "such as 7 (500 times)"}),
        (
            EVEN,
            UNEVEN,
            {"uneven-buckets": "ranks 0-1 own 3 and the rest 2, which alone makes 1.20×"},
        ),
        (EVEN % 2, Table("t", 2), {"empty-shards": "ranks 2-3 with none", "hot-id": "under 2.0×"}),
        (pd.Series([*EVEN, None, None]), TABLE, {"missing-ids": "2 missing ids"}),
        ([[], []], TABLE, {"no-ids": "no id of t"}),
        ([0, 1, 2000, 3999], TABLE, {"small-sample": "chance alone could give its 2.0×"}),
        (
            np.tile(np.arange(4000).repeat(2), 4),
            TABLE,
            {"uneven-steps": "over all steps the busiest receives 1.00×"},
        ),
        (
            {"o": EVEN, "t": EVEN},
            [Table("o", 4000), UNEVEN],
            {"mixed-tables": "every feature: 4 and 10", "uneven-buckets": "such as 12"},
        ),
    ],
)
def test_causes(data, tables, expected):
    found = {finding.code: finding.message for finding in analyze(data, tables).findings}
    assert found.keys() - {"assumed-row-wise"} == expected.keys()
    for code, evidence in expected.items():
        assert evidence in found[code]


def test_many_tables_with_one_cause_share_its_findings():
    names = [f"t{index}" for index in range(30)]
    tables = [Table(name, 10**6) for name in names]
    findings = analyze(dict.fromkeys(names, EVEN), tables, loads_only=True).findings
    assert len(findings) == 3 and findings[1].message.endswith("Also in t2, t3, t4 and 25 more.")
