"""What `plot_history` draws, for a small model that overfits a few synthetic pairs."""

import npseq2seq as ns

translator = ns.Translator.train(
    ns.synthetic_pairs(400), hidden=48, epochs=30, batch_size=16, learning_rate=0.01, validation=0.2
)
translator.plot_history("docs/figures/history.svg")
