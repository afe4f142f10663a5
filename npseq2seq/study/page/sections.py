"""The parts of the page that show the whole sentence at once."""

from collections.abc import Sequence

import numpy as np

from npseq2seq.ops.gru import GruStep
from npseq2seq.study import stages
from npseq2seq.study.page.marks import heat_map, number, strip, text, vector
from npseq2seq.study.page.mathml import math
from npseq2seq.study.trace import Trace


def attention(trace: Trace) -> str:
    if trace.weights is None:
        return f"<p>The {text(trace.decoder)} decoder has no attention: it sees only C.</p>"
    labels = stages.target_labels(trace), stages.key_labels(trace)
    return (
        f"<p>Each row is {math('α')} at one step: how the word written on the left shares its "
        "attention among the words above. The largest share is in bold.</p>"
        + heat_map("Attention weights", trace.weights, *labels)
    )


def reach(trace: Trace) -> str:
    norms = trace.gradient_reach
    totals = norms.sum(axis=1, keepdims=True)
    shares = norms / np.where(totals > 0, totals, 1)
    labels = stages.target_labels(trace), stages.source_labels(trace)
    return (
        f"<p>The size of each word’s gradient at each source embedding, "
        f"{math('‖∂ log p_t(y_t) / ∂x_j‖')}, as a share of its row. Unlike attention, it counts "
        "every path: a word’s embedding also moves the encoder’s other states, and C.</p>"
        + heat_map("Gradient shares", shares, *labels, totals=totals[:, 0])
    )


def encoder(trace: Trace) -> str:
    x, bound = trace.source_embeddings, float(np.max(np.abs(trace.source_embeddings)))
    h_bound = len(stages.encoder_runs(trace))  # each GRU's state lies within ±1, and they add up
    rows = "".join(
        f'<tr><th scope="row">{text(word)}</th><td class="numbers">{trace.source_ids[j]}</td>'
        f"<td>{vector(x[j], bound)}</td><td>{vector(trace.values[j], h_bound)}</td></tr>"
        for j, word in enumerate(trace.source_tokens)
    )
    equations = [
        stages.EMBEDDING,
        *(equation for equation, _ in stages.encoder_runs(trace)),
        *stages.summary_equations(trace),
    ]
    return (
        f'<ul class="equations">{"".join(f"<li>{math(line)}</li>" for line in equations)}</ul>'
        f'<table class="rows"><thead><tr><th scope="col">token</th><th scope="col" class="id">'
        f'id {math("w_j")}</th><th scope="col">{math("x_j")}</th><th scope="col">{math("h_j")}'
        f'</th></tr></thead><tbody>{rows}<tr><th scope="row">{math("C")}</th><td></td><td></td>'
        f"<td>{vector(trace.summary, h_bound)}</td></tr></tbody></table>"
    )


def gates(trace: Trace) -> str:
    equations = "".join(f"<li>{math(line)}</li>" for line in stages.GRU_EQUATIONS)
    tables = [
        _gate_table(f"Encoder: {math(equation)}", run, trace.source_tokens, by_step=False)
        for equation, run in stages.encoder_runs(trace)
    ]
    if trace.decoder_gru is not None:
        tables.append(_gate_table("Decoder", trace.decoder_gru, trace.target_tokens, by_step=True))
    return f'<ul class="equations">{equations}</ul>{"".join(tables)}'


def _gate_table(title: str, run: GruStep, words: Sequence[str], *, by_step: bool) -> str:
    rows = []
    for t, word in enumerate(words):
        cells = "".join(
            f'<td>{strip(gate[t], low, 1)}<span class="numbers">{number(gate[t].mean(), 2)}</span>'
            "</td>"
            for gate, low in ((run.r, 0), (run.z, 0), (run.n, -1))
        )
        step = f' data-step="{t}"' if by_step else ""
        rows.append(f'<tr{step}><th scope="row">{text(word)}</th>{cells}</tr>')
    names = (("reset", "r"), ("update", "z"), ("candidate", "n"))
    head = "".join(f'<th scope="col">{name} {math(letter)}</th>' for name, letter in names)
    return (
        f'<h3>{title}</h3><table class="rows gates"><thead><tr><th scope="col">token</th>{head}'
        f"</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    )
