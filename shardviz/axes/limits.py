"""Bounds on input, far above real use, so that nonsense is refused at once."""

from shardviz.errors import InputError

MAX_RANKS = 2**20
MAX_MESH_AXES = 32
MAX_NDIM = 64
MAX_FACTORS = 1024
MAX_TENSORS = 1024
MAX_ELEMENTS = 2**56  # A rank's bytes must fit an int64.
MAX_TEXT = 100_000
MAX_TRAFFIC_RANKS = 4096
MAX_RUN_BYTES = 2**30
MAX_RUN_PRODUCTS = 2**36


def check_limit(what: str, count: int, limit: int) -> None:
    """Refuse a count that is past its limit."""
    if count > limit:
        shown = f"{count:,}" if count < 10**30 else "over 10^30"
        raise InputError(f"{what} is {shown}, past the limit of {limit:,}. Give a smaller one.")
