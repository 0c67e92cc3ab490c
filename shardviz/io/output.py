"""Writing a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shardviz.errors import InputError

UNFINISHED = "_UNFINISHED"  # within a folder of parts, until all of them are in place


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on disk."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Cannot write to {path!r}: pass a file's path.")
    target = Path(path).expanduser().resolve()  # through a link, not over it
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Choose a folder that exists, has room and may be written."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))
    return Path(path)
