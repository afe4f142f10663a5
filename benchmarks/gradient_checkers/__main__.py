"""python -m benchmarks.gradient_checkers [--seeds 0 1 2] [--keep FOLDER]

Verdicts and calls of f are counted; nothing is timed. Prints the tables of docs/gradcheck.md.
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.gradient_checkers.cases import FLOAT64, SETTINGS, SIZES, cases
from benchmarks.gradient_checkers.checkers import CHECKERS, run


def score(seed):
    return [
        {
            "case": f"seed {seed}, {case.family}, {case.setting}",
            "setting": case.setting,
            "size": case.size,
            "fault": case.fault,
            **{name: run(checker, case, seed) for name, checker in CHECKERS.items()},
        }
        for case in cases(seed)
    ]


def kept_score(seed, folder):
    path = folder / f"{seed}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(score(seed)))
    return json.loads(path.read_text())


def table(title, groups):
    """For each group of cases, how many each checker failed."""
    print(f"\n| {title} | Cases | {' | '.join(CHECKERS)} |\n|---|{'--:|' * (len(CHECKERS) + 1)}")
    for label, rows in groups.items():
        counts = [sum(row[name][0] == "fail" for row in rows) for name in CHECKERS]
        print(f"| {label} | {len(rows)} | {' | '.join(map(str, counts))} |")


def show(rows):
    right, wrong = [r for r in rows if not r["size"]], [r for r in rows if r["size"]]
    by_setting = {s: [r for r in right if r["setting"] == s] for s in SETTINGS}
    table("Right gradients rejected", by_setting | {"all": right})
    faults = {
        f"float64, {size:.0e}": [r for r in wrong if r["setting"] in FLOAT64 and r["size"] == size]
        for size in SIZES
    }
    for setting in (s for s in SETTINGS if s not in FLOAT64):
        faults[f"{setting}, 1e-03 to 1"] = [r for r in wrong if r["setting"] == setting]
    table("Faults caught", faults | {"all": wrong})

    print("\nMedian calls of f:")
    for label, group in {"right": right, "wrong": wrong}.items():
        calls = {name: statistics.median(row[name][1] for row in group) for name in CHECKERS}
        print(f"  {label}: {calls}")
    print("\nRight gradients that we did not pass, and faults that we did not fail:")
    for row in rows:
        if row["ours"][0] != ("fail" if row["size"] else "pass"):
            fault = f"{row['fault']} by {row['size']:.0e}" if row["size"] else "right"
            rejecting = [name for name in CHECKERS if row[name][0] == "fail"]
            print(f"  {row['case']}, {fault}: {row['ours'][0]}; failed by {rejecting}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument("--keep", type=Path, help="keep each seed's verdicts here, and reuse them")
    args = parser.parse_args()
    scores = [kept_score(seed, args.keep) if args.keep else score(seed) for seed in args.seeds]
    show([row for rows in scores for row in rows])
