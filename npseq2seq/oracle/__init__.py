"""Check someone else's GRU, attention or embedding against ours, and name its mistake."""

from npseq2seq.oracle.checks import check_attention, check_embedding, check_gru, check_gru_cell
from npseq2seq.oracle.layouts import from_layout, to_layout
from npseq2seq.oracle.vectors import verify, write_vectors
from npseq2seq.oracle.verdict import Failure, Finding, Verdict

__all__ = [
    "Failure",
    "Finding",
    "Verdict",
    "check_attention",
    "check_embedding",
    "check_gru",
    "check_gru_cell",
    "from_layout",
    "to_layout",
    "verify",
    "write_vectors",
]
