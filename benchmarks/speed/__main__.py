"""Each contender runs in its own process, turn about, on the same number of threads."""

import argparse
import compileall
import json
import os
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import npseq2seq as ns
from benchmarks.speed import workloads

CONTENDERS = ("ours", "peer")
COURSE_STEPS = 192
# Our first steps are quicker than later ones, since Adam skips rows that have no momentum yet.
SETTLING_STEPS = 704
SCALING_PAIRS = 640


class Bench:
    def __init__(self, folder, threads, repeats):
        self.folder, self.repeats = Path(folder), repeats
        # An OPENBLAS_* override can choose a slower kernel, or another number of threads.
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        self.env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))

    def python(self, *words):
        done = subprocess.run(
            [sys.executable, *words], env=self.env, stdout=subprocess.PIPE, text=True, check=True
        )
        return done.stdout

    def alternate(self, measure):
        """→ our results, the peer's"""
        rounds = [[measure(who) for who in CONTENDERS] for _ in range(self.repeats)]
        return list(zip(*rounds, strict=True))

    def task(self, name, job):
        path = self.folder / "job.json"
        path.write_text(json.dumps(job))
        return self.alternate(
            lambda who: json.loads(self.python("-m", f"benchmarks.speed.{who}", name, path))
        )

    def start_up(self, job):
        compileall.compile_dir(Path(ns.__file__).parent, quiet=1)  # as pip has done for PyTorch
        commands = {
            "ours": ("npseq2seq", "translate", job["model"]),
            "peer": ("benchmarks.speed.peer", "translate", job["checkpoint"]),
        }

        def measure(who):
            started = time.perf_counter()
            self.python("-m", *commands[who], job["sentences"][0])
            return {"seconds": time.perf_counter() - started}

        return self.alternate(measure)


def translation_job(workload, folder):
    """One briefly trained model in both libraries' files, and 1,000 distinct sentences."""
    pairs = [tuple(map(" ".join, pair)) for pair in workload["lexicon"] + workload["train"]]
    job = {"model": str(folder / "model.npz"), "checkpoint": str(folder / "model.pt")}
    model = ns.Translator.train(pairs, epochs=2, holdout=0, out=job["model"])
    saved = {
        "weights": {name: torch.from_numpy(array) for name, array in model.params.items()},
        "source": model.source_words,
        "target": model.target_words,
        "longest": max(len(target) for _, target in workload["lexicon"] + workload["train"]),
    }
    torch.save(saved, job["checkpoint"])
    sources = sorted({" ".join(source) for source, _ in workload["train"]})
    return job | {"sentences": random.Random(0).sample(sources, min(1000, len(sources)))}


def median(runs, key):
    return statistics.median(run[key] for run in runs)


def show(work, results, key="seconds"):
    """Medians, with the least and the most. For time the ratio is PyTorch's over ours."""
    ours, peer = ([run[key] for run in runs] for runs in results)
    ratios = [b / a if key == "seconds" else a / b for a, b in zip(ours, peer, strict=True)]
    cells = [
        f"{statistics.median(values):.3g}{unit} ({min(values):.3g}–{max(values):.3g})"
        for values, unit in zip(
            (ours, peer, ratios),
            (" s", " s", "×") if key == "seconds" else (" MB", " MB", ""),
            strict=True,
        )
    ]
    print("|", " | ".join([work, *cells]), "|", flush=True)


def show_targets(bench, workload):
    job = translation_job(workload, bench.folder)
    print("| Work | Ours | PyTorch | Ratio |\n|---|---|---|---|")
    show("One epoch, batch 64", epochs := bench.task("epoch", workload))
    some = random.Random(0).choices(workload["train"], k=COURSE_STEPS + SETTLING_STEPS)
    sample = {"train": some[:COURSE_STEPS], "before": some[COURSE_STEPS:]}
    show(f"{COURSE_STEPS} steps, batch 1", bench.task("course", workload | sample))
    show("Greedy translation of 1,000 sentences", greedy := bench.task("greedy", job))
    show("Process start to one translation", bench.start_up(job))
    show("Peak memory of that epoch", epochs, "megabytes")
    ours, peer = ([text.replace(" ", "") for text in runs[0]["output"]] for runs in greedy)
    print(f"\n{sum(map(str.__eq__, ours, peer))} of {len(ours)} translations are the same.\n")


def show_growth(bench):
    print("| Synthetic pairs | Our time | Our memory | PyTorch's time | PyTorch's memory |")
    print("|---|---|---|---|---|")
    base = bench.task("epoch", workloads.synthetic(SCALING_PAIRS))
    cells = [f"{median(r, 'seconds'):.2f} s | {median(r, 'megabytes'):.0f} MB" for r in base]
    print(f"| {SCALING_PAIRS} pairs, one epoch |", " | ".join(cells), "|", flush=True)
    for name, sizes in (
        ("corpus", (10 * SCALING_PAIRS, 1, 1)),
        ("sentence length", (SCALING_PAIRS, 10, 1)),
        ("vocabulary", (SCALING_PAIRS, 1, 10)),
    ):
        grown = bench.task("epoch", workloads.synthetic(*sizes))
        cells = [
            f"{median(after, key) / median(before, key):.1f}×"
            for before, after in zip(base, grown, strict=True)
            for key in ("seconds", "megabytes")
        ]
        print(f"| Ten times the {name} |", " | ".join(cells), "|", flush=True)


def show_machine(bench):
    probe = "import numpy, json, threadpoolctl as t; print(json.dumps(t.threadpool_info()))"
    blas = [
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture')})"
        for pool in json.loads(bench.python("-c", probe))
    ]
    config = bench.python("-c", "import torch; print(torch.__version__, torch.__config__.show())")
    print(f"{platform.platform()}, Python {platform.python_version()}")
    print(f"NumPy's BLAS: {', '.join(blas) or 'unknown'}")
    print(f"PyTorch {config.split()[0]}'s BLAS:", *re.findall(r"BLAS_INFO=(\w+)", config))
    print(f"{bench.env['OMP_NUM_THREADS']} threads each, {bench.repeats} runs\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", help="default: synthetic pairs of the course's size")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=["targets", "growth"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, args.threads, args.repeats)
        show_machine(bench)
        if args.only != "growth":
            workload = workloads.from_corpus(args.corpus) if args.corpus else workloads.synthetic()
            show_targets(bench, workload)
        if args.only != "targets":
            show_growth(bench)


main()
