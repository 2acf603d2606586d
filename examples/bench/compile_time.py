#!/usr/bin/env python3
"""Compares the time to compile the quick start with that of the same program in raw NCCL.

Other arguments go to the compiler ($CXX), such as -O2 or -I with the folder of nccl.h.
"""

from __future__ import annotations

import argparse
import os
import resource
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
LIMIT = 5


def processor_seconds(command: list[str]) -> float:
    """This depends less on what else is running than the time on the clock does."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    if subprocess.run(command, env={**os.environ, "CCACHE_DISABLE": "1"}).returncode != 0:
        sys.exit(f"error: this failed: {shlex.join(command)}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=3, help="compilations of each (default: 3)")
    arguments, flags = parser.parse_known_args()
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")

    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *flags]
    compiler += [f"-I{HERE.parents[1] / 'include'}", f"-I{cuda / 'include'}"]
    compiler += ["-c", "-o", os.devnull]
    raw, ours = [], []
    for _ in range(arguments.runs):
        raw.append(processor_seconds([*compiler, str(HERE / "quick_start_raw.cpp")]))
        ours.append(processor_seconds([*compiler, str(HERE.parent / "quick_start.cpp")]))

    ratio = median(ours) / median(raw)
    verdict = "met" if ratio <= LIMIT else "MISSED"
    print(f"raw NCCL {median(raw):.2f} s, ncclpp {median(ours):.2f} s: {ratio:.1f} times", end="")
    print(f" (limit {LIMIT}: {verdict})")


if __name__ == "__main__":
    main()
