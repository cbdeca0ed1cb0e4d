"""Writing to standard streams, which may be full, closed or in a small encoding."""

import errno
import os
from contextlib import suppress
from typing import TextIO

from .._system.text import printable


def write(stream: TextIO | None, text: str) -> None:
    """Write lines, with control characters and whatever the stream cannot encode escaped."""
    if stream is None:
        raise OSError(errno.EBADF, "it is closed")
    encoding = stream.encoding or "utf-8"
    lines = "".join(f"{printable(line)}\n" for line in text.split("\n"))
    try:
        stream.write(lines.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python flushes again at exit, and would print that failure too.
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
