"""python -m benchmarks.gradient_checkers.full_size

Find one entry that is off by 1e-5 in the gradient of the course-size `dot` model.
"""

import argparse
import tracemalloc

import autograd
import numpy as np

from npseq2seq import gradcheck, seq2seq

SOURCE_WORDS, TARGET_WORDS, LENGTH = 2803, 4345, 6


def find_planted_entry(name, seed):
    rng = np.random.default_rng(seed)
    params = seq2seq.init(SOURCE_WORDS, TARGET_WORDS, decoder="dot", seed=seed)
    source, target = (rng.integers(2, words, (1, LENGTH)) for words in (SOURCE_WORDS, TARGET_WORDS))
    source[:, -1] = target[:, -1] = 1
    lengths = np.array([LENGTH])
    index = tuple(int(rng.integers(size)) for size in params[name].shape)

    def loss(params):
        return seq2seq.loss(params, source, lengths, target, lengths, decoder="dot")

    def spoilt(params):
        gradient = autograd.grad(loss)(params)
        gradient[name][index] += 1e-5
        return gradient

    tracemalloc.start()
    report = gradcheck(loss, (params,), grad=spoilt, seed=seed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    named = report.worst and (report.worst.path, report.worst.index) == ((0, name), index)
    print(
        f"{name}{list(index)} of {sum(p.size for p in params.values()):,} parameters: "
        f"{'named' if named else 'MISSED'} in {report.evaluations} evaluations, "
        f"peak memory {peak / sum(p.nbytes for p in params.values()):.1f} times the parameters"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["decoder.out.weight", "encoder.gru.weight_hh_l0", "encoder.embedding.weight"]
    parser.add_argument("parameters", nargs="*", default=names, help="where to plant the fault")
    for name in parser.parse_args().parameters:
        find_planted_entry(name, seed=0)
