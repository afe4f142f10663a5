"""--out and --force, for the commands that convert a model."""

import argparse
import os

from npseq2seq.errors import InputError
from npseq2seq.files import check_writable


def add_out_flags(parser: argparse.ArgumentParser, metavar: str, meaning: str) -> None:
    parser.add_argument("--out", required=True, metavar=metavar, help=meaning)
    parser.add_argument("--force", action="store_true", help="replace --out if it exists")


def check_out(args: argparse.Namespace, *inputs: str | None) -> None:
    """Refuse, before any work, an --out that cannot be written or would lose a file."""
    check_writable(args.out)
    if not os.path.isfile(args.out):
        return
    if any(path and os.path.exists(path) and os.path.samefile(path, args.out) for path in inputs):
        raise InputError(f"{args.out} is also being read: choose another --out")
    if not args.force:
        raise InputError(f"{args.out} exists: give --force to replace it, or another --out")
