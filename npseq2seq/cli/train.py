"""`npseq2seq train`."""

import argparse
import os
from contextlib import closing
from dataclasses import fields
from typing import Any

from npseq2seq.cli.console import note
from npseq2seq.cli.corpus_flags import add_corpus_flags, read_corpus
from npseq2seq.cli.progress import Display
from npseq2seq.errors import InputError
from npseq2seq.translation.settings import PRESETS, Settings
from npseq2seq.translator import Translator


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pairs", metavar="PAIRS", help="a file of sentence pairs")
    parser.add_argument("--out", required=True, metavar="MODEL", help="the .npz to write")
    parser.add_argument("--resume", action="store_true", help="go on from what MODEL holds")
    parser.add_argument("--force", action="store_true", help="replace MODEL if it exists")
    parser.add_argument("--preset", choices=PRESETS, help="a recipe, which other flags override")
    group = parser.add_argument_group("settings")
    for setting in fields(Settings):
        kind = type(setting.default)
        reading: dict[str, Any] = {
            "type": kind,
            "metavar": {int: "N", float: "X"}.get(kind, "NAME"),
        }
        group.add_argument(
            "--" + setting.name.replace("_", "-"),
            help=f"{setting.metadata['meaning']} (default: {setting.default})",
            **({"action": argparse.BooleanOptionalAction} if kind is bool else reading),
        )
    add_corpus_flags(parser)


def run(args: argparse.Namespace) -> int:
    for corpus in filter(None, (args.pairs, args.target)):
        if os.path.exists(args.out) and os.path.samefile(corpus, args.out):
            raise InputError(f"--out {args.out} is the corpus itself: choose another name")
    given = {setting.name: getattr(args, setting.name) for setting in fields(Settings)}
    with closing(Display()) as display:
        Translator.train(
            read_corpus(args.pairs, args),
            preset=args.preset,
            out=args.out,
            resume=args.resume,
            force=args.force,
            report=display.line,
            on_step=display.step,
            **{name: value for name, value in given.items() if value is not None},
        )
    note(f"the model is in {args.out}")
    return 0
