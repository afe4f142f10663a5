"""Bytes to lines of text. The encoding is never guessed."""

import codecs

from npseq2seq.errors import InputError
from npseq2seq.translation.corpus.limits import MAX_LINE_CHARACTERS, MAX_LINES

_BYTE_ORDER_MARKS = {  # UTF-32's starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def decode_lines(content: bytes, name: str, encoding: str | None = None) -> list[str]:
    """Lines without their ends. A byte-order mark settles the encoding; the default is UTF-8."""
    marked = (codec for mark, codec in _BYTE_ORDER_MARKS.items() if content.startswith(mark))
    encoding = next(marked, encoding or "utf-8")
    try:
        text = content.decode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a text encoding; try cp1252") from None
    except UnicodeError as error:
        before = content[: getattr(error, "start", 0)].decode(encoding, "replace")
        line = _unify(before).count("\n") + 1
        raise InputError(
            f"{name}, line {line}, is not {encoding.upper()} text. Name its encoding with "
            "--encoding: cp1252 for Western European Windows, gbk for Chinese, and so on"
        ) from None
    text = _unify(text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{name}, line {line}, holds a zero byte. It is not a text file, or it is UTF-16 "
            "without a byte-order mark: then give --encoding utf-16-le or utf-16-be"
        )
    text = text.removesuffix("\n")
    if text.count("\n") >= MAX_LINES:
        raise InputError(f"{name} has more than {MAX_LINES:,} lines, which is the limit")
    lines = text.split("\n") if text else []  # not splitlines(): a sentence may hold U+2028
    for number, sentence in enumerate(lines, 1):
        if len(sentence) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}, line {number}, has {len(sentence):,} characters; "
                f"the limit is {MAX_LINE_CHARACTERS:,}"
            )
    return lines


def _unify(text: str) -> str:
    """One kind of line end, and no byte-order marks: joined files have them in the middle."""
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
