"""Test vectors as a header for C99 and C++, and back again."""

import json
import re
from typing import Any

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.oracle.precision import Arrays, is_float
from npseq2seq.oracle.problem import Probe, Problem

MARK = "npseq2seq manifest:"
FIELD_PREFIXES = {"inputs": "", "outputs": "", "cotangents": "cotangent_", "gradients": "grad_"}

TEMPLATE = """\
/* Test vectors for {op} in {dtype}, written by npseq2seq. Arrays are row-major, in PyTorch's
   layout. An absent input is NULL. Print your results with {op}_print, and judge them with
   `npseq2seq verify THIS_FILE RESULTS`. */
#ifndef NPSEQ2SEQ_{OP}_H
#define NPSEQ2SEQ_{OP}_H

#include <stdio.h>

#define {OP}_CASES {count}
{defines}
typedef {real} {op}_real;

typedef struct {{
    const char *name;
    int {sizes};
{fields}
}} {op}_case;

/* One line of a results file. A name is such as "outputs/{output}" or "gradients/{wrt}". */
static inline void {op}_print(int number, const char *name, const {op}_real *values, int count) {{
    printf("case%d/%s", number, name);
    for (int i = 0; i < count; i++) printf(" %.17g", (double)values[i]);
    printf("\\n");
}}

{arrays}

static const {op}_case {op}_cases[{OP}_CASES] = {{
{cases}
}};

/* {mark} {manifest} */
#endif
"""


def render(problem: Problem, probes: list[Probe], manifest: dict[str, Any], arrays: Arrays) -> str:
    op = problem.operator
    # Every argument has a field, given or not, so that one program compiles with any header.
    integers = {"ids": "int", "lengths": "int", "mask": "unsigned char"}
    cells = [
        f"{kind}_{side}{suffix}"
        for suffix in problem.suffixes
        for kind in ("weight", "bias")
        for side in ("ih", "hh")
    ]
    inputs = [n for a in problem.signature.arguments for n in (cells if a == "params" else [a])]
    types = {f"inputs/{name}": integers.get(name, f"{op}_real") for name in inputs}
    types |= {f"outputs/{name}": "double" for name in problem.signature.outputs}
    types |= {f"cotangents/{name}": f"{op}_real" for name in problem.signature.outputs}
    types |= {f"gradients/{name}": "double" for name in inputs if name not in integers}

    definitions, cases = [], []
    for number, probe in enumerate(probes):
        row = [json.dumps(probe.name), *map(str, problem.sizes(probe.inputs).values())]
        for member, kind in types.items():
            key = f"case{number}/{member}"
            row.append(_identifier(op, key) if key in arrays else "NULL")
            if key in arrays:
                definitions.append(f"static const {kind} {row[-1]}[] = {{{_values(arrays[key])}}};")
        cases.append("    {" + ",\n     ".join(row) + "},")
    shapes = {key: array.shape for key, array in arrays.items()}
    settings: dict[str, Any] = {}
    if op.startswith("gru"):
        settings = {"RESET_AFTER": int(problem.reset_after)}
        settings |= {"LAYERS": problem.layers, "DIRECTIONS": problem.directions}
    elif op == "attention":
        root = "(1.0 / sqrt((double)(key_size))) /* needs math.h */"
        settings = {"SCALE(key_size)": root if problem.scale == "sqrt" else f"({problem.scale!r})"}
    return TEMPLATE.format(
        op=op,
        OP=op.upper(),
        dtype=problem.dtype,
        count=len(probes),
        defines="".join(f"#define {op.upper()}_{k} {value}\n" for k, value in settings.items()),
        real="double" if problem.dtype == "float64" else "float",
        sizes=", ".join(problem.signature.sizes),
        fields="\n".join(f"    const {kind} *{_field(member)};" for member, kind in types.items()),
        output=problem.signature.outputs[0],
        wrt=inputs[0],
        arrays="\n".join(definitions),
        cases="\n".join(cases),
        mark=MARK,
        manifest=json.dumps(manifest | {"shapes": shapes}),
    )


def parse(text: str) -> tuple[Any, Arrays]:
    """The manifest and arrays of a header that `render` wrote. Raises ValueError or KeyError."""
    if MARK not in text:
        raise ValueError("its closing manifest is missing")
    manifest = json.loads(text.partition(MARK)[2].partition("*/")[0])
    bodies = dict(re.findall(r"\b(\w+)\[\]\s*=\s*\{([^{}]*)\}", text))
    arrays = {}
    for key, shape in manifest["shapes"].items():
        words = bodies[_identifier(manifest["operator"], key)].replace("f", "").split(",")
        arrays[key] = np.array([float(word) for word in words]).reshape(shape)
    return manifest, arrays


def _identifier(operator: str, key: str) -> str:
    return f"{operator}_{key.replace('/', '_')}"


def _field(member: str) -> str:
    group, name = member.split("/")
    return FIELD_PREFIXES[group] + name


def _values(array: Array) -> str:
    suffix = "f" if is_float(array) and array.itemsize < 8 else ""
    words = [
        f"{x!r}{suffix}" for x in array.astype(float if is_float(array) else int).ravel().tolist()
    ]
    return ",".join("\n    " + ", ".join(words[i : i + 4]) for i in range(0, len(words), 4))
