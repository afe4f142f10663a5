"""The vector file: a problem, its probes and their right results, as .npz, JSON or a C header."""

import json
import os
import re
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from npseq2seq.errors import InputError
from npseq2seq.files import FilePath, atomic_write
from npseq2seq.oracle import c_header
from npseq2seq.oracle.array_files import GROUPS, KEY, MAX_BYTES, read_arrays
from npseq2seq.oracle.comparison import RIGHT, predict
from npseq2seq.oracle.precision import Arrays, stored
from npseq2seq.oracle.probes import check_count
from npseq2seq.oracle.problem import Probe, Problem

FORMAT = 1
MAX_CASES = 100
WHOLE = {"ids": np.int64, "lengths": np.int64, "mask": np.bool_}


def write(path: FilePath, problem: Problem, probes: list[Probe]) -> None:
    form = os.path.splitext(path)[1].lower()
    if form not in (".npz", ".json", ".h"):
        raise InputError(f"cannot write {path}: the name must end in .npz, .json or .h")
    numbers = 2 * sum(a.size for p in probes for a in (*p.inputs.values(), *p.cotangents.values()))
    if numbers * (8 if form == ".npz" else 28) > MAX_BYTES:  # then `verify` could not read it
        raise InputError(
            f"{numbers:,} numbers would take {path} past the limit of {MAX_BYTES:,} bytes"
        )
    cases = [_groups(problem, probe) for probe in probes]
    arrays = {
        f"case{number}/{group}/{name}": array
        for number, case in enumerate(cases)
        for group in GROUPS
        for name, array in case[group].items()
    }
    manifest = {"format": FORMAT, **asdict(problem), "cases": [probe.name for probe in probes]}
    with atomic_write(path) as file:
        if form == ".npz":
            np.savez(file, manifest=json.dumps(manifest), **arrays)
        elif form == ".h":
            file.write(c_header.render(problem, probes, manifest, arrays).encode())
        else:
            described = [
                {"name": probe.name, "sizes": problem.sizes(probe.inputs), **case}
                for probe, case in zip(probes, cases, strict=True)
            ]
            document = manifest | {"cases": described}
            file.write(json.dumps(document, default=np.ndarray.tolist).encode() + b"\n")


def _groups(problem: Problem, probe: Probe) -> dict[str, Arrays]:
    try:
        outputs, gradients = (predict(problem, RIGHT, probe, way) for way in (False, True))
    except InputError:  # a probe that must be refused has no right results
        outputs, gradients = {}, {}
    inputs, cotangents = (stored(a, problem.dtype) for a in (probe.inputs, probe.cotangents))
    return dict(zip(GROUPS, (inputs, outputs, cotangents, gradients), strict=True))


def by_case(path: FilePath, arrays: Arrays, count: int) -> list[dict[str, Arrays]]:
    """Arrays under flat keys, sorted into cases and groups."""
    cases: list[dict[str, Arrays]] = [{group: {} for group in GROUPS} for _ in range(count)]
    for key, array in arrays.items():
        match = KEY.fullmatch(key)
        if match is None:
            raise InputError(f"{path} has the key {key[:60]!r}; keys are like case0/outputs/h_n")
        if int(match[1]) >= count:
            raise InputError(f"{path} has {key}, but the cases are numbered 0 to {count - 1}")
        cases[int(match[1])][match[2]][match[3]] = array
    return cases


def read(path: FilePath) -> tuple[Problem, list[Probe]]:
    """The problem and its probes. The right results are not read, but computed again."""
    manifest, arrays = read_arrays(path)
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise InputError(f"{path} is not a vector file; `npseq2seq vectors` writes one")
    if manifest["format"] != FORMAT:
        raise InputError(
            f"{path} has format {manifest['format']}, and this version reads format {FORMAT}: "
            "upgrade npseq2seq"
        )
    try:
        problem = Problem(**{setting.name: manifest[setting.name] for setting in fields(Problem)})
        names = manifest["cases"]
        if not 0 < len(names) <= MAX_CASES:
            raise ValueError(f"it has {len(names)} cases; expected 1 to {MAX_CASES}")
        cases = by_case(path, arrays, len(names))
        return problem, [_probe(problem, *pair) for pair in zip(names, cases, strict=True)]
    except (ValueError, TypeError, KeyError, IndexError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"cannot use the vectors in {path}: {cause}") from error


@np.errstate(all="ignore")
def _probe(problem: Problem, name: Any, case: dict[str, Arrays]) -> Probe:
    """One case, checked by running the reference on it."""
    inputs = {key: a.astype(WHOLE.get(key, np.float64)) for key, a in case["inputs"].items()}
    cotangents = {k: case["cotangents"][k].astype(np.float64) for k in problem.signature.outputs}
    for key, array in (inputs | cotangents).items():
        changed = key in WHOLE and (array != case["inputs"][key]).any()
        if changed or not array.size or not np.isfinite(array).all():
            raise ValueError(f"{key} is empty, or holds a value that it cannot have")
    sizes = problem.sizes(inputs)
    across = sizes.get("keys") or sizes.get("width") or sizes["hidden"]
    check_count(sizes["batch"] * sizes.get("queries", sizes.get("steps", 1)) * across)
    if problem.operator == "attention":
        b, t, s, d, e = sizes.values()
        shapes = {"q": (b, t, d), "k": (b, s, d), "v": (b, s, e), "mask": (b, t, s)}
        if any(array.shape != shapes.get(key) for key, array in inputs.items()):
            raise ValueError(f"its inputs do not have the shapes {shapes}")
    cells = {key.removeprefix("weight_hh") for key in inputs if key.startswith("weight_hh")}
    if problem.operator.startswith("gru") and cells != set(problem.suffixes):
        raise ValueError("its weights do not match its layers and directions")
    for key, output in problem.reference(inputs).items():
        if output.shape != cotangents[key].shape:
            raise ValueError(f"the cotangent of {key} does not have the shape {output.shape}")
    return Probe(re.sub(r"[^\w ,-]", " ", str(name))[:80], inputs, cotangents)
