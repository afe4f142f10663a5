"""--out and --force, for the commands that write a model."""

import argparse
import os

from npseq2seq.errors import InputError
from npseq2seq.files import check_writable


def add_out_flags(parser: argparse.ArgumentParser, metavar: str, meaning: str) -> None:
    parser.add_argument("--out", required=True, metavar=metavar, help=meaning)
    parser.add_argument("--force", action="store_true", help="replace --out if it exists")


def refuse_an_input_as_out(out: str, *inputs: str | None) -> None:
    """Not even --force writes over a file that the command reads."""
    existing = [path for path in inputs if path and os.path.exists(path)]
    if os.path.isfile(out) and any(os.path.samefile(path, out) for path in existing):
        raise InputError(f"{out} is also being read: choose another --out")


def check_out(args: argparse.Namespace, *inputs: str | None) -> None:
    """Refuse, before any work, an --out that cannot be written or would lose a file."""
    check_writable(args.out)
    refuse_an_input_as_out(args.out, *inputs)
    if os.path.isfile(args.out) and not args.force:
        raise InputError(f"{args.out} exists: give --force to replace it, or another --out")
