"""The rows of an English embedding table, before and after training on synthetic pairs."""

import numpy as np

import npseq2seq as ns
from npseq2seq.study.plots import BLUE, INK, ORANGE, picture
from npseq2seq.translation import grammar

NOUNS = grammar.BEINGS + grammar.THINGS
KINDS = {  # words, marker, colour
    "noun, masculine in French": ([n.english for n in NOUNS if not n.feminine], "o", BLUE),
    "noun, feminine in French": ([n.english for n in NOUNS if n.feminine], "D", ORANGE),
    "adjective": ([a.english for a in grammar.MOODS + grammar.COLOURS], "^", "#2b8a3e"),
    "verb": ([v.english + end for v in grammar.VERBS for end in ("", "s")], "x", INK),
}
SIZES = {"decoder": "luong", "hidden": 32, "embedding_scale": 0.1}

pairs = ns.synthetic_pairs(2000)
translator = ns.Translator.train(pairs, **SIZES, epochs=8, batch_size=32, learning_rate=0.01)
words = translator.source_words
untrained = ns.seq2seq.init(len(words), len(translator.target_words), **SIZES)
shown = [word for members, *_ in KINDS.values() for word in members]

with picture("docs/figures/embedding.svg", (8.4, 4.2)) as figure:
    stages = {"before training": untrained, "after training": translator.params}
    for axes, (title, params) in zip(figure.subplots(1, 2), stages.items(), strict=True):
        rows = params["encoder.embedding.weight"][[words.index(word) for word in shown]]
        left, spread, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        points = dict(zip(shown, left[:, :2] * spread[:2], strict=True))
        for kind, (members, marker, colour) in KINDS.items():
            x, y = np.transpose([points[word] for word in members])
            axes.plot(x, y, marker, c=colour, ms=6, label=kind)
        axes.set(title=title, xlabel="first principal component", ylabel="second")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
