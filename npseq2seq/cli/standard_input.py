"""Lines of standard input, in batches as large as have arrived.

A file is translated many lines at a time, while a person, or a program at the other end of a
pipe, gets an answer to each line before sending the next.
"""

import codecs
import io
from collections.abc import Iterator
from typing import Any

from npseq2seq.errors import InputError
from npseq2seq.translation.corpus.limits import MAX_LINE_CHARACTERS

_CHUNK_BYTES = 1 << 16


def arriving_lines(stream: Any, encoding: str | None) -> Iterator[list[str]]:
    pending, done = "", 0
    try:
        for text in _arriving_text(stream, encoding):
            *lines, pending = (pending + text).split("\n")
            if lines:
                yield lines
            done += len(lines)
            if len(pending) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"line {done + 1} is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = done + before.count(b"\n") + 1
        raise InputError(
            f"line {line} of standard input is not valid {encoding or 'UTF-8'}: "
            "name its encoding with --encoding, such as cp1252"
        ) from None
    if pending:
        yield [pending]


def _arriving_text(stream: Any, encoding: str | None) -> Iterator[str]:
    if not hasattr(stream, "buffer"):  # already text, as in an IDE's console
        yield from stream or ()
        return
    chunk = stream.buffer.read1(_CHUNK_BYTES)
    utf16 = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    name = encoding or ("utf-16" if utf16 else "utf-8-sig")
    try:
        "x".encode(name)  # also refuses codecs that are not for text
    except LookupError:
        raise InputError(f"--encoding: there is no text encoding {name!r}") from None
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    while chunk:
        yield decoder.decode(chunk)
        chunk = stream.buffer.read1(_CHUNK_BYTES)
    yield decoder.decode(b"", final=True)
