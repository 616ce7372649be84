"""Images and PDFs that a user attaches to a message."""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from foldline.runtime.log.chain import MAX_EVENT_BYTES
from foldline.runtime.log.content import Media

# The types that providers take, by how their files begin. A file's name is often wrong about it.
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF",
}


def read_attachment(name: str) -> Media:
    """Read the file `name`, which may be quoted or escaped, as a terminal does with a file that is dropped on it.

    Raises:
        ValueError: There is no such file, or it is too large, or it is no image or PDF.
    """
    # Unlike `Path`, `os.path` raises nothing for a name that is too long, or that only looks like a `~user`.
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        with suppress(ValueError):
            path = Path(os.path.expanduser(" ".join(shlex.split(name))))
    if not os.path.isfile(path):
        raise ValueError(f"Cannot attach {name}: there is no such file.")
    if (size := path.stat().st_size) > MAX_EVENT_BYTES:
        raise ValueError(f"Cannot attach {name}: it has {size:,} bytes, and the limit is {MAX_EVENT_BYTES:,}.")
    data = path.read_bytes()
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return Media(media_type, data, path.name)
    raise ValueError(f"Cannot attach {name}: it is not a PNG, JPEG, GIF, WebP or PDF file.")
