"""Sentence pairs: from files as people have them to distinct, tokenized pairs.

unpacking (bytes) → lines → rows (cells) → columns → reading (pairs) → preparation (tokens)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npseq2seq.translation.corpus.preparation import Corpus, Pairs, prepare
    from npseq2seq.translation.corpus.reading import PairFile, read_pairs

__all__ = ["Corpus", "PairFile", "Pairs", "prepare", "read_pairs"]


def __getattr__(name: str) -> Any:
    """Import on first use: translating needs `limits` alone, and must start quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "reading" if name in ("PairFile", "read_pairs") else "preparation"
    return getattr(import_module(f"{__name__}.{home}"), name)
