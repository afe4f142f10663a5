"""`python -m npseq2seq`."""

from npseq2seq.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
