"""The checks for code in other languages: write the probes to a file, and judge its results."""

from collections.abc import Mapping
from typing import Any

from npseq2seq.errors import InputError
from npseq2seq.files import FilePath, check_writable
from npseq2seq.oracle import vector_files
from npseq2seq.oracle.array_files import read_arrays
from npseq2seq.oracle.candidate import UnusableError, numbers
from npseq2seq.oracle.judge import judge
from npseq2seq.oracle.precision import Arrays, is_float
from npseq2seq.oracle.probes import Abilities, make_probes
from npseq2seq.oracle.problem import Observation, Problem
from npseq2seq.oracle.verdict import Verdict

OPTIONS = {
    "gru_cell": ("reset_after", "bias"),
    "gru": ("reset_after", "layers", "bidirectional", "bias", "initial_state", "lengths"),
    "attention": ("scale", "mask", "masked_rows"),
    "embedding": (),
}


def write_vectors(
    operator: str,
    path: FilePath,
    *,
    dtype: Any = "float64",
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    **options: Any,
) -> int:
    """Write the probes of `check_<operator>`, with their right outputs and gradients.

    The path ends in .npz, .json or .h. The options are those of that check. Returns the number
    of cases.
    """
    conventions = {k: v for k, v in options.items() if k in Problem.__dataclass_fields__}
    problem = Problem(operator, dtype, **conventions)
    for name in options.keys() - OPTIONS[operator]:
        known = ", ".join(OPTIONS[operator]) or "none"
        raise InputError(f"{name} is not an option of {operator}; it has {known}")
    able = Abilities(sizes, **{k: v for k, v in options.items() if k not in conventions})
    check_writable(path)
    probes = make_probes(problem, able, seed)
    vector_files.write(path, problem, probes)
    return len(probes)


def verify(vectors: FilePath, results: FilePath) -> Verdict:
    """Judge a file of results as `check_*` judges a function. Gradients are optional."""
    problem, probes = vector_files.read(vectors)
    cases = vector_files.by_case(results, read_arrays(results)[1], len(probes))
    observations = []
    for number, (probe, case) in enumerate(zip(probes, cases, strict=True)):
        floats = {name: array for name, array in probe.inputs.items() if is_float(array)}
        for name in (name for name in probe.cotangents if name not in case["outputs"]):
            raise InputError(f"{results} has no case{number}/outputs/{name}")
        # A program may print a gradient for h0 or a bias in a case that has none.
        unused = {"h0"} | {f"bias_{s}{cell}" for s in ("ih", "hh") for cell in problem.suffixes}
        for name in case["gradients"].keys() - floats.keys() - unused:
            known = ", ".join(floats)
            raise InputError(f"{results} has case{number}/gradients/{name}; the inputs are {known}")
        seen = Observation(probe)
        try:
            seen.outputs = _shaped(case["outputs"], probe.cotangents, "")
            seen.gradients = _shaped(case["gradients"], floats, "the gradient of ")
        except UnusableError as error:
            seen.faults.append(f"case{number} {error}")
        observations.append(seen)
    return judge(problem, observations)


def _shaped(given: Arrays, like: Arrays, label: str) -> Arrays:
    """A flat list of the right length is taken in row-major order."""
    arrays = {}
    for name in (name for name in like if name in given):
        array, shape = given[name], like[name].shape
        flat = array.shape == (like[name].size,)
        arrays[name] = numbers(label + name, array.reshape(shape) if flat else array, shape)
    return arrays
