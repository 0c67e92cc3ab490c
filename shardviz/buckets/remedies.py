"""The remedies that are tried, and what each asks of a training job."""

from typing import NamedTuple


class Remedy(NamedTuple):
    title: str
    how: str
    stock_pooled: bool = True  # whether TorchRec can do it unchanged, for bags
    stock_sequence: bool = True
    changes_checkpoints: bool = True


# Of remedies that score the same, the earlier is the simpler.
REMEDIES = {
    "buckets": Remedy("A bucket count that divides", "Every rank owns equally many buckets."),
    "shrink": Remedy(
        "A smaller id space", "The table ends at the largest id seen; leave room for later ones."
    ),
    "interleave": Remedy("Interleave the ids", "Neighbouring ids go to neighbouring ranks."),
    "hash": Remedy(
        "Hash the ids", "A one-to-one hash picks each id's rank, whatever their stride."
    ),
    "fitted": Remedy(
        "A fitted remapping",
        "Cold ids are dealt round the ranks, and each hot id gets a spare row on the lightest.",
    ),
    "boundaries": Remedy(
        "Fitted boundaries",
        "Shards hold equally many lookups, not equally many rows.",
        stock_pooled=False,
        stock_sequence=False,
        changes_checkpoints=False,
    ),
    "replicate": Remedy(
        "Replicate the hot rows",
        "Every rank holds a copy of the hot rows, whose ids are never sent.",
        stock_pooled=False,
        stock_sequence=False,
    ),
    "replicate_and_hash": Remedy(
        "Replicate the hot rows, hash the rest",
        "Every rank holds a copy of the hot rows, and a one-to-one hash spreads the others.",
        stock_pooled=False,
        stock_sequence=False,
    ),
    "deduplicate": Remedy(
        "Drop duplicates",
        "Each batch sends an id once. For sequence "
        "tables, TorchRec has EmbeddingCollectionSharder(use_index_dedup=True).",
        stock_pooled=False,
        changes_checkpoints=False,
    ),
}
