"""npseq2seq vectors: write test vectors for a port of an operator."""

import argparse
from typing import Any

from npseq2seq.cli.console import note
from npseq2seq.errors import InputError
from npseq2seq.oracle import write_vectors
from npseq2seq.oracle.precision import PRECISIONS
from npseq2seq.oracle.problem import SIGNATURES
from npseq2seq.oracle.vectors import OPTIONS

# Each flag turns off the option of `write_vectors` that it is listed with.
SWITCHES = {
    "reset_after": ("--reset-before", "GRU: apply the reset gate before the hidden matrix"),
    "bias": ("--no-bias", "GRU: give no biases"),
    "initial_state": ("--no-initial-state", "gru: never give h0"),
    "lengths": ("--no-lengths", "gru: never give lengths"),
    "mask": ("--no-mask", "attention: never give a mask"),
    "masked_rows": ("--no-masked-rows", "attention: let every query see a key"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    names = "; ".join(f"{op}: {' '.join(sign.sizes)}" for op, sign in SIGNATURES.items())
    parser.add_argument(
        "operator",
        type=lambda name: name.replace("-", "_"),
        choices=list(SIGNATURES),
        metavar="OPERATOR",
        help=", ".join(SIGNATURES),
    )
    parser.add_argument("--out", required=True, metavar="FILE", help="an .npz, .json or .h file")
    parser.add_argument(
        "--dtype", choices=list(PRECISIONS), default="float64", help="what your code computes in"
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=N",
        help=f"the sizes that your code is fixed to; the others vary ({names})",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="chooses the values")
    parser.add_argument("--layers", type=int, metavar="N", help="gru: layers (default 1)")
    parser.add_argument(
        "--bidirectional", action="store_const", const=True, help="gru: both directions"
    )
    parser.add_argument(
        "--scale", type=_scale, help="attention: a number, or sqrt for 1/√(key size) (default 1)"
    )
    for option, (flag, text) in SWITCHES.items():
        parser.add_argument(flag, dest=option, action="store_const", const=False, help=text)


def run(args: argparse.Namespace) -> int:
    options: dict[str, Any] = {}
    for option in ("layers", "bidirectional", "scale", *SWITCHES):
        if getattr(args, option) is not None:
            options[option] = getattr(args, option)
            if option not in OPTIONS[args.operator]:
                flag = SWITCHES[option][0] if option in SWITCHES else f"--{option}"
                raise InputError(f"{flag} does not apply to {args.operator}")
    sizes = _sizes(args.operator, args.sizes)
    count = write_vectors(
        args.operator, args.out, dtype=args.dtype, sizes=sizes, seed=args.seed, **options
    )
    note(f"wrote {count} cases of {args.operator} in {args.dtype} to {args.out}")
    return 0


def _scale(word: str) -> float | str:
    try:
        return word if word == "sqrt" else float(word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or sqrt, got {word!r}") from None


def _sizes(operator: str, words: list[str]) -> dict[str, int]:
    """NAME=N pairs, or every size in order as bare numbers."""
    known = SIGNATURES[operator].sizes
    words = " ".join(words).replace(",", " ").split()
    if len(words) == len(known) and all(word.isdecimal() for word in words):
        words = [f"{name}={word}" for name, word in zip(known, words, strict=True)]
    sizes = {}
    for word in words:
        name, _, number = word.partition("=")
        if not number.isdecimal() or len(number) > 18:
            raise InputError(f"--sizes takes NAME=N, with names {', '.join(known)}; got {word!r}")
        sizes[name.replace("-", "_")] = int(number)
    return sizes
