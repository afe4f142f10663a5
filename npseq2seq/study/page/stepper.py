"""The decoder's steps: for each output word, each equation with the numbers that it gave."""

import numpy as np

from npseq2seq.study import stages
from npseq2seq.study.page.marks import bar, ranking, text, vector
from npseq2seq.study.page.mathml import math
from npseq2seq.study.stages import Stage
from npseq2seq.study.trace import Trace

_MEANINGS = {
    "e": "The embedding of the word before.",
    "Q": "The query: what this step looks for in the source.",
    "scores": "How well the query matches each position.",
    "α": "The weights: positive, and summing to 1.",
    "C_t": "The context: the rows of V, averaged with those weights.",
    "s_t": "The decoder’s new state.",
    "o_t": "What the output layer reads.",
    stages.OUTPUT: "The five likeliest words. The first is written.",
}


def word_buttons(trace: Trace) -> str:
    return "".join(
        f'<button type="button" data-step="{t}">{text(word)}</button>'
        for t, word in enumerate(stages.target_labels(trace))
    )


def steps(trace: Trace) -> str:
    step_stages = stages.decoder_stages(trace)
    words = zip(stages.previous_labels(trace), stages.target_labels(trace), strict=True)
    return "".join(
        f'<article class="step"><h3>Step {t + 1} of {len(trace.states)}: after '
        f"<bdi>{text(previous)}</bdi>, write <bdi>{text(word)}</bdi></h3><ol>"
        + "".join(_stage(trace, stage, index, t) for index, stage in enumerate(step_stages))
        + "</ol></article>"
        for t, (previous, word) in enumerate(words)
    )


def _stage(trace: Trace, stage: Stage, index: int, t: int) -> str:
    return (
        f'<li data-stage="{index}"><div class="equation">{math(stage.equation)}'
        f'<span class="shape">{stage.shape}</span></div>'
        f'<div class="detail"><p>{_MEANINGS.get(stage.symbol, "")}</p>'
        f"{_numbers(trace, stage, t)}</div></li>"
    )


def _numbers(trace: Trace, stage: Stage, t: int) -> str:
    if stage.values is None:
        return ""
    if stage.symbol == stages.OUTPUT:
        return ranking(((word, p, bar(p)) for word, p in trace.likeliest(t)), best=0)
    if stage.symbol not in stages.OVER_SOURCE:
        return vector(stage.values[t])
    words, listed = stages.key_labels(trace), stages.listed_keys(trace, t)
    values = stage.values[t, listed]
    low, high = (0, 1) if stage.symbol == "α" else (min(values.min(), 0), max(values.max(), 0))
    span = high - low or 1
    rows = (
        (words[j], value, bar(abs(value) / span, (min(value, 0) - low) / span))
        for j, value in zip(listed, values, strict=True)
    )
    rest = len(words) - len(listed)
    more = f"<p>And {rest} more, each with less weight.</p>" if rest else ""
    return ranking(rows, best=int(np.argmax(values))) + more
