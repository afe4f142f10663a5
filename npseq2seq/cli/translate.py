"""`npseq2seq translate`."""

import argparse
import sys

from npseq2seq.cli.console import add_beam_flag, typed_text
from npseq2seq.cli.standard_input import arriving_lines
from npseq2seq.errors import InputError
from npseq2seq.translator import Translator


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model from train or import-torch")
    parser.add_argument(
        "sentences", nargs="*", metavar="SENTENCE", help="without any, standard input is read"
    )
    add_beam_flag(parser)
    parser.add_argument("--encoding", metavar="NAME", help="of standard input, if not UTF-8")


def run(args: argparse.Namespace) -> int:
    translator = Translator.load(args.model)
    translator.translate([], beam=args.beam)  # refuse a bad --beam before waiting for input
    if args.sentences:
        _show(translator.translate(map(typed_text, args.sentences), beam=args.beam))
        return 0
    done = 0
    for lines in arriving_lines(sys.stdin, args.encoding):
        try:
            _show(translator.translate(lines, beam=args.beam))
        except InputError:  # give the translations that come before the bad line, and name it
            for number, line in enumerate(lines, done + 1):
                try:
                    _show(translator.translate([line], beam=args.beam))
                except InputError as error:
                    raise InputError(f"line {number}: {error}") from None
        done += len(lines)
    return 0


def _show(translations: list[str]) -> None:
    print(*translations, sep="\n", flush=True)
