"""What the two contenders' processes share: their arguments, and the one line they print."""

import json
import re
import resource
import sys
import time
from pathlib import Path

WARM_UP_STEPS = 3


def peak_megabytes():
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, ru_maxrss would count the parent's memory too
        return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def serve(tasks):
    """Run `TASK FILE`. A task prepares, then returns the work to be timed."""
    task, path = sys.argv[1:]
    work = tasks[task](json.loads(Path(path).read_text()))
    started = time.perf_counter()
    output = work()
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "megabytes": peak_megabytes(), "output": output}))
