"""Exact translations against sentence length, on the synthetic grammar.

The result is written where docs/figures/draw/context_length.py reads it.
"""

import json
from pathlib import Path

import npseq2seq as ns
from benchmarks.runs import on_each_core, print_header, print_row
from npseq2seq.translation.text import tokenize

DECODERS = ("fixed", "plain", "dot", "luong")
TRAINING, UNSEEN, CLAUSES = 8000, 1200, 3
RESULT = Path(__file__).parent.parent / "docs/figures/draw/context_length.json"
BANDS = [(4, 7), (8, 11), (12, 15), (16, 19), (20, 30)]  # source tokens


def measure(decoder):
    pairs = ns.synthetic_pairs(TRAINING + UNSEEN, max_clauses=CLAUSES)
    model = ns.Translator.train(
        pairs[:TRAINING],
        decoder=decoder,
        hidden=96,
        epochs=15,
        learning_rate=0.01,
        decay=0.5,
        embedding_scale=0.5,
        holdout=0,
    )
    unseen = pairs[TRAINING:]
    outputs = model.translate(english for english, _ in unseen)
    marks = [
        (len(tokenize(english)), tokenize(output) == tokenize(french))
        for (english, french), output in zip(unseen, outputs, strict=True)
    ]
    bands = [[right for n, right in marks if least <= n <= most] for least, most in BANDS]
    return [round(100 * sum(band) / len(band), 1) for band in bands]


if __name__ == "__main__":
    names = [f"{least}–{most}" for least, most in BANDS]
    exact = dict(zip(DECODERS, on_each_core(measure, DECODERS), strict=True))
    print_header("Source tokens", *names)
    for decoder, row in exact.items():
        print_row(f"`{decoder}`", *row)
    RESULT.write_text(json.dumps({"bands": names, "exact": exact}) + "\n")
