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
    quick_start = str(HERE.parent / "quick_start.cpp")
    ways = {
        "raw NCCL": [str(HERE / "quick_start_raw.cpp")],
        "ncclpp, separate": ["-DNCCLPP_SEPARATE_COMPILATION", quick_start],
        "ncclpp, header-only": [quick_start],
        "header-only, parse alone": ["-fsyntax-only", quick_start],
        "ncclpp::separate itself": [str(HERE.parents[1] / "cmake" / "separate.cpp")],
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(arguments.runs):
        for name, words in ways.items():
            times[name].append(processor_seconds([*compiler, *words]))

    raw = median(times["raw NCCL"])
    for name, taken in times.items():
        print(f"{name:<24} {median(taken):6.2f} s {median(taken) / raw:5.1f} times")


if __name__ == "__main__":
    main()
