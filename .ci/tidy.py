"""Runs clang-tidy on every file of a build: tidy.py BUILD_FOLDER JOBS

clang-tidy spends most of its time on ncclpp's and the standard library's headers, so files that see
the same headers are checked together. If such a batch is not clean, perhaps only because two of its
files use one name, each is checked alone.
"""

import json
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(sys.argv[1]).resolve()
# Delayed parsing skips the templates that a file does not use, which are mostly the standard
# library's.
TIDY = [
    "clang-tidy",
    "--quiet",
    f"--config-file={Path(__file__).resolve().parent.parent / '.clang-tidy'}",
    "--extra-arg=-fdelayed-template-parsing",
]
# These define what other files declare or define too.
ALONE = (
    "bench_tests",
    "comm_tests",
    "health_fake",
    "ncclpp_separate",
    "ncclpp_sim",
    "single_header",
)

Command = dict[str, str]


def tidy(*arguments: str) -> str:
    """Returns the findings."""
    done = subprocess.run([*TIDY, *arguments], capture_output=True, text=True, check=False)
    return "" if done.returncode == 0 else f"{done.stdout}{done.stderr}{arguments[0]} failed\n"


def flags_of(command: Command) -> list[str]:
    words = shlex.split(command["command"].replace("-isystem ", "-isystem"))
    return words[1 : words.index("-o")]


def make_batches(commands: list[Command]) -> list[list[Command]]:
    """Files of one folder often share a namespace, so a batch has at most one of each."""
    times_built = Counter(command["file"] for command in commands)
    taken: Counter[tuple[bool, str]] = Counter()
    batches: dict[object, list[Command]] = defaultdict(list)
    for command in commands:
        folder, _, target = command["command"].split(" -o ")[1].partition("CMakeFiles/")
        if target.startswith(ALONE) or times_built[command["file"]] > 1:
            batches[command["file"]] = [command]
            continue
        separate = "-DNCCLPP_SEPARATE_COMPILATION" in flags_of(command)
        batches[separate, taken[separate, folder]].append(command)
        taken[separate, folder] += 1
    return sorted(batches.values(), key=len, reverse=True)


def check_together(name: str, batch: list[Command]) -> str:
    source = BUILD / f"{name}.cpp"
    source.write_text(
        "".join(
            f'#define main main_{number}\n#include "{command["file"]}"\n#undef main\n'
            for number, command in enumerate(batch)
        )
    )
    flags = {flag.split("=")[0]: flag for command in batch for flag in flags_of(command)}
    # Only the real main may leave out its return.
    return tidy(str(source), "--", *flags.values(), "-Wno-return-type")


def check(number: int, batch: list[Command]) -> str:
    if len(batch) > 1:
        findings = check_together(f"batch_{number}", batch)
        if not findings:
            return ""
        print(f"Checking {len(batch)} files one by one, because of:", findings.splitlines()[0])
    return "".join(tidy(command["file"], "-p", str(BUILD)) for command in batch)


def main() -> int:
    batches = make_batches(json.loads((BUILD / "compile_commands.json").read_text()))
    with ThreadPoolExecutor(int(sys.argv[2])) as pool:
        findings = "".join(pool.map(check, range(len(batches)), batches))
    print(findings, end="")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
