"""Typed facts as JSON values, and back.

A kind of report declares its facts as frozen dataclasses, whose field names are the saved file's
keys. A new field needs a default, or a migration that fills it in.
"""

from typing import Any


def to_json(facts: Any) -> Any:
    import msgspec  # here, so that `shardviz doctor` runs in a broken installation

    # numpy's scalars and arrays slip into facts easily.
    return msgspec.to_builtins(facts, str_keys=True, enc_hook=lambda value: value.tolist())


def from_json(saved: Any, facts_type: Any) -> Any:
    """Raises an error that names the place of a missing or mistyped value."""
    import msgspec

    return msgspec.convert(saved, facts_type, str_keys=True)
