from pathlib import Path

import numpy as np
import pytest

from npseq2seq.oracle import mutants
from npseq2seq.oracle.catalogue import mistakes
from npseq2seq.oracle.catalogue.page import markdown
from npseq2seq.oracle.comparison import predict
from npseq2seq.oracle.probes import Abilities, make_probes
from npseq2seq.oracle.problem import Problem

PROBLEMS = [
    Problem("gru_cell", reset_after=False),
    Problem("gru", layers=2, bidirectional=True),
    Problem("attention", scale="sqrt"),
    Problem("embedding"),
]


def test_the_page_of_causes_is_current():
    page = Path(__file__).parents[2] / "docs" / "causes.md"
    assert page.read_text(encoding="utf-8") == markdown(), "see docs/oracle.md, Adding a mistake"


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.operator)
def test_a_mutant_with_no_change_is_the_operator(problem):
    for probe in make_probes(problem, Abilities(), 0):
        for name, value in mutants.run(problem, {}, probe.inputs).items():
            np.testing.assert_allclose(value, problem.reference(probe.inputs)[name], atol=1e-10)


@pytest.mark.parametrize("problem", PROBLEMS[1:], ids=lambda problem: problem.operator)
def test_every_variant_can_be_differentiated(problem):
    probe = make_probes(problem, Abilities(), 0)[2]
    for mistake in mistakes(problem, "forward") + mistakes(problem, "backward"):
        with np.errstate(all="ignore"):
            gradients = predict(problem, frozenset([mistake]), probe, backward=True)
        assert all(g.shape == probe.inputs[name].shape for name, g in gradients.items())
