"""Bytes into text, by charset_normalizer.

>>> decode("José".encode("cp1252")), decode("José".encode("utf-16"))
('José', 'José')
"""

import math

from charset_normalizer import CharsetMatch, from_bytes

WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_NARROW_OR_MARKED = ["utf_8", "utf_16", "utf_32", "cp1252"]  # utf_16 and utf_32 need a BOM


def decode(data: bytes) -> str:
    """A whole file without its BOM. Raises UnicodeError, so that the caller can name the file."""
    if (match := _best_match(data)) is None:
        raise UnicodeError("The bytes are not UTF-8, UTF-16, UTF-32 or Windows-1252.")
    return str(match)


def encoding_of(data: bytes) -> str | None:
    """Python's name for the encoding of whole characters, if one fits."""
    match = _best_match(data)
    return None if match is None else match.encoding


def _best_match(data: bytes) -> CharsetMatch | None:
    # The library scores how much a text looks like prose, which ids and code do not: by default it
    # takes b"u_1\n" for two Chinese characters. So it scores only the byte order of UTF-16
    # without a BOM, which is a candidate only if the first character has a zero byte.
    is_wide = 0 in data[:2]
    return from_bytes(
        data,
        cp_isolation=WIDE if is_wide else _NARROW_OR_MARKED,
        steps=1,
        chunk_size=512 if is_wide else 0,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
