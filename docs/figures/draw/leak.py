"""The same model scored on a split of the lines, and on sentences that it has never seen."""

import numpy as np

import npseq2seq as ns
from npseq2seq.study.plots import BLUE, ORANGE, picture

EPOCHS = (1, 3, 6, 10, 15, 20, 30)
SETTINGS = {"hidden": 48, "batch_size": 16, "learning_rate": 0.01, "holdout": 0}

pairs = ns.synthetic_pairs(500)
lines, unseen = pairs[:200] * 6, pairs[200:]
lines = [lines[place] for place in np.random.default_rng(0).permutation(len(lines))]
test_lines, train_lines = lines[:120], lines[120:]


def exact(translator, test):
    outputs = translator.translate([english for english, _ in test])
    right = [ours.lower() == pair[1].lower() for ours, pair in zip(outputs, test, strict=True)]
    return 100 * np.mean(right)


models = [ns.Translator.train(train_lines, epochs=epochs, **SETTINGS) for epochs in EPOCHS]
with picture("docs/figures/leak.svg", (6.6, 3.8)) as figure:
    axes = figure.subplots()
    for label, test, style, colour in (
        ("a random tenth of the lines", test_lines, "s--", ORANGE),
        ("unseen sentences", unseen, "o-", BLUE),
    ):
        scores = [exact(model, test) for model in models]
        axes.plot(EPOCHS, scores, style, c=colour, ms=5, label=label, clip_on=False)
        axes.text(EPOCHS[-1] + 0.7, scores[-1], f"{scores[-1]:.0f}%", c=colour, va="center")
    axes.set(xlabel="epoch", ylabel="translations exactly right (%)", ylim=(0, 100), xlim=(0, 33))
    axes.grid(axis="y", alpha=0.3)
    axes.legend(title="scored on", loc="upper left")
