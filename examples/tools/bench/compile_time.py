#!/usr/bin/env python3
"""Measures the processor time to compile typical files, against raw NCCL and against release 0.1.

Other arguments go to the compiler ($CXX), such as -O2 or -I with the folder of nccl.h.
"""

from __future__ import annotations

import argparse
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

FILES = Path(__file__).resolve().parent / "compile_time"
ROOT = FILES.parents[3]
FIRST_RELEASE = "89210d4"

# A compilation is the compiler's arguments, apart from those that all share.
Compilation = tuple[str, ...]


@dataclass
class Row:
    title: str
    subject: Compilation
    baseline: Compilation
    against: str
    limits: tuple[float, float] | None = None  # Without optimisation, and with it.


def rows(released: Path) -> list[Row]:
    def using(include: Path, source: Path, header: str = "", *flags: str) -> Compilation:
        choice = [f"-DNCCLPP_HEADER=<{header}>"] if header else []
        return (f"-I{include}", *choice, *flags, str(source))

    now = ROOT / "include"
    raw = (str(FILES / "quick_start_raw.cpp"),)
    single, whole = "ncclpp_single.hpp", "ncclpp/ncclpp.hpp"
    found = []
    for name, light in ("buffers", "ncclpp/cuda.hpp"), ("calls", "ncclpp/communicator.hpp"):
        source = FILES / f"{name}.cpp"
        for title, subject in (
            (light, using(now, source, light)),
            (f"{single}, no runtime", using(now, source, single, "-DNCCLPP_NO_RUNTIME")),
        ):
            found.append(Row(f"{name}, {title}", subject, raw, "raw NCCL", (3, 4.5)))
        for header in whole, single:
            subject, baseline = using(now, source, header), using(released, source, header)
            found.append(Row(f"{name}, {header}", subject, baseline, "0.1", (1, 1)))
    team = ROOT / "examples" / "quick_start.cpp"
    for title, source in ("makes a team", team), ("connects a job", FILES / "job.cpp"):
        found.append(Row(title, using(now, source), using(released, source), "0.1", (1, 1)))
    separate = using(now, team, "", "-DNCCLPP_SEPARATE_COMPILATION")
    found.append(Row("makes a team, separate compilation", separate, raw, "raw NCCL"))
    library = using(now, ROOT / "cmake" / "separate.cpp")
    found.append(Row("ncclpp::separate itself", library, raw, "raw NCCL"))
    return found


def processor_seconds(command: list[str]) -> float:
    """This depends less on what else is running than the time on the clock does."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    if subprocess.run(command, env={**os.environ, "CCACHE_DISABLE": "1"}).returncode != 0:
        sys.exit(f"error: this failed: {shlex.join(command)}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def headers_from_git(folder: Path) -> Path:
    command = ["git", "-C", str(ROOT), "archive", FIRST_RELEASE, "include"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode != 0:
        sys.exit("error: git's history lacks release 0.1; give its include folder as --released")
    subprocess.run(["tar", "-xC", str(folder)], input=archive.stdout, check=True)
    return folder / "include"


def measure(chosen: list[Row], flags: list[str], runs: int) -> None:
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *flags]
    compiler += [f"-I{cuda / 'include'}", "-c", "-o", os.devnull]
    levels = [flag for flag in flags if flag.startswith("-O")]
    optimised = levels[-1:] not in ([], ["-O0"])

    times: dict[Compilation, list[float]] = {
        each: [] for row in chosen for each in (row.baseline, row.subject)
    }
    for _ in range(runs):
        for words, taken in times.items():
            taken.append(processor_seconds([*compiler, *words]))

    print(f"{'file':<40} {'time':>8} {'against':>18} {'ratio':>6} {'limit':>6}")
    for row in chosen:
        subject, baseline = median(times[row.subject]), median(times[row.baseline])
        line = f"{row.title:<40} {subject:6.2f} s {row.against:>9} {baseline:6.2f} s"
        line += f" {subject / baseline:6.2f}"
        if row.limits:
            limit = row.limits[optimised]
            line += f" {limit:6.2f} {'met' if subject / baseline <= limit else 'MISSED'}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=3, help="compilations of each (default: 3)")
    parser.add_argument("--only", default="", help="just the rows whose title holds this text")
    parser.add_argument("--released", type=Path, help="0.1's include folder (default: from git)")
    arguments, flags = parser.parse_known_args()
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    if arguments.released and not (arguments.released / "ncclpp_single.hpp").is_file():
        parser.error(f"{arguments.released} is not an include folder of ncclpp")

    with tempfile.TemporaryDirectory() as folder:
        released = arguments.released or headers_from_git(Path(folder))
        chosen = [row for row in rows(released) if arguments.only in row.title]
        if not chosen:
            parser.error(f"no row's title holds {arguments.only!r}")
        measure(chosen, flags, arguments.runs)


if __name__ == "__main__":
    main()
