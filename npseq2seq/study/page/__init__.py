"""A trace as one HTML page that needs no network.

Python writes every number and word, escaped. The script only shows, hides and marks them, so no
text of the user's passes through it, and without it the page lists all the steps in order.
"""

from html import escape
from importlib.resources import files
from string import Template

from npseq2seq.study import stages
from npseq2seq.study.page import diagram, sections, stepper
from npseq2seq.study.page.marks import text
from npseq2seq.study.trace import Trace


def page(trace: Trace) -> str:
    (S, H), (T, V) = trace.source_embeddings.shape, trace.log_probs.shape
    return Template(_resource("page.html")).substitute(
        style=_resource("page.css"),
        script=_resource("page.js"),
        sentence=text(trace.sentence),
        translation=text(trace.translation),
        decoder=text(trace.decoder),
        sizes=f"hidden size H = {H}, S = {S} tokens in, T = {T} out, {V} target words",
        remarks="".join(f'<p class="remark">{text(line)}</p>' for line in stages.remarks(trace)),
        attention=sections.attention(trace),
        words=stepper.word_buttons(trace),
        diagram=diagram.diagram(trace),
        steps=stepper.steps(trace),
        encoder=sections.encoder(trace),
        gates=sections.gates(trace),
        reach=sections.reach(trace),
    )


def notebook_cell(trace: Trace) -> str:
    """The page in a frame, which keeps its style and keys apart from the notebook's."""
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{text(trace.sentence)} → '
        f"{text(trace.translation)}</div>"  # all that an untrusted notebook shows
        '<iframe title="A traced translation" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{escape(page(trace))}"></iframe>'
    )


def _resource(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
