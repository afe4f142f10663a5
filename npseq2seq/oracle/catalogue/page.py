"""The catalogue as a page of the manual, docs/causes.md."""

from npseq2seq.oracle.catalogue import CAUSES
from npseq2seq.oracle.catalogue.entry import Cause

HEAD = """\
# The causes that the oracle can name

These are the identifiers in `verdict.causes`; see [the oracle](oracle.md). A *convention* is what
some library does on purpose. `a` is a constant that the oracle fits and reports. This page is made
from the catalogue: to change it, [change the catalogue](oracle.md#adding-a-mistake).

| Cause | Checks | Kind | In short |
|---|---|---|---|
"""


def markdown() -> str:
    return HEAD + "".join(map(_row, CAUSES)) + "".join(map(_section, CAUSES))


def _row(cause: Cause) -> str:
    name, checks = cause.identifier, ", ".join(f"`{name}`" for name in cause.operators)
    kind = "convention" if cause.convention else "mistake"
    kind += "" if "forward" in cause.passes else ", backward"
    return f"| [`{name}`](#{name}) | {checks} | {kind} | {cause.explanation} |\n"


def _section(cause: Cause) -> str:
    forms = dict.fromkeys(variant.words.replace("{a}", "a") for variant in cause.variants)
    rows = [("computes", form) for form in forms] + [("expected", cause.expected)]
    formulas = "".join(f"    {label}  {text}\n" for label, text in rows)
    return f"\n## {cause.identifier}\n\n{cause.explanation}\n\n{formulas}\n**Fix.** {cause.fix}\n"
