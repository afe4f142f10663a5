"""Sentence pairs: from files as people have them to distinct, tokenized pairs."""

from npseq2seq.translation.corpus.preparation import Corpus, Pairs, inspect_pairs, prepare
from npseq2seq.translation.corpus.reading import PairFile, read_pairs

__all__ = ["Corpus", "PairFile", "Pairs", "inspect_pairs", "prepare", "read_pairs"]
