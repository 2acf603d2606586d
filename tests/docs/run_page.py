"""run_page.py PAGE PROGRAMS: runs a page's code blocks in order, and checks the output it shows.

PROGRAMS is the folder of the build's programs. The blocks share a temporary folder.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import manual
import output
from manual import Block

TIME_LIMIT = 240
SKIPPED = 77
# What runs before each tool. The doctor must not see this machine's own GPUs.
TOOLS = {
    "ncclpp-doctor": '[ "$1" = --dumps ] || set -- "$@" --root . --nvml ./none',
    "ncclpp-bench": "",
}
ENVIRONMENT = {
    "NCCLPP_SIM_QUIET": "1",
    "NCCLPP_TIMEOUT": "60s",
    "NCCLPP_CONNECT_TIMEOUT": "60s",
    "NCCL_SOCKET_IFNAME": "=lo",
    # Open MPI, as any user, on any number of cores, and over loopback.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_plm_rsh_agent": "false",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


class Wrong(Exception):
    """A block does not do what the page says."""


class Missing(Exception):
    """This machine or build lacks a program that a block needs."""


def write_script(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)


class Session:
    def __init__(self, folder: Path, programs: Path) -> None:
        self.folder = folder
        self.examples = programs / "manual_examples"
        self.places: dict[str, Block] = {}  # C++ blocks, by the name that a reader gives each
        self.unused: dict[str, Block] = {}  # what has been saved since the last command
        self.environment = {**os.environ, **ENVIRONMENT, "PATH": f"{folder}:{os.environ['PATH']}"}
        (folder / "ncclpp").symlink_to(manual.ROOT)
        for tool in TOOLS:
            if (programs / f"{tool}_sim").exists():
                command = shlex.quote(str(programs / f"{tool}_sim"))
                write_script(folder / tool, f'#!/bin/sh\n{TOOLS[tool]}\nexec {command} "$@"\n')

    def run(self, block: Block) -> None:
        settings = block.settings
        runs = block.language == "sh" or block.is_compiled
        if "not-run" in settings and settings["not-run"] and block.language not in ("cpp", "cuda"):
            print(f"{block.place}: not run, because {settings['not-run']}")
        elif "from" in settings:
            check_excerpt(block)
        elif "file" in settings:
            self.save(settings["file"], block.text, block)
        elif "program" in settings:
            self.places[f"{settings['program']}.cpp"] = block
            command = shlex.join([str(self.examples), block.place])
            self.save(settings["program"], f'#!/bin/sh\nexec {command} "$@"\n', block)
        elif runs:
            self.compare(block, self.shell(block) if block.language == "sh" else self.job(block))
            return
        else:
            raise Wrong("nothing tests this block")
        if block.output:
            raise Wrong("nothing checks the output that follows this block")

    def save(self, name: str, text: str, block: Block) -> None:
        write_script(self.folder / name, text)
        self.unused[name] = block

    @contextlib.contextmanager
    def start(
        self, command: list[str], variables: dict[str, str], stderr: int
    ) -> Iterator[subprocess.Popen[str]]:
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env={**self.environment, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def shell(self, block: Block) -> str:
        """Runs commands, and returns what they print on both streams."""
        for tool in ("mpirun", *TOOLS):
            path = str(self.folder) if tool in TOOLS else None
            if tool in block.text and not shutil.which(tool, path=path):
                raise Missing(f"{block.place} needs {tool}")
        self.unused.clear()
        job = {"NCCLPP_JOB_ID": uuid.uuid4().hex}
        with self.start(["bash", "-ec", block.text], job, subprocess.STDOUT) as process:
            printed = process.communicate(timeout=TIME_LIMIT)[0]
        if process.returncode != int(block.settings.get("status", 0)):
            raise Wrong(f"it ended with status {process.returncode}, after printing\n{printed}")
        return printed

    def job(self, block: Block) -> str:
        """Runs a fragment as a job, and returns what rank 0 prints."""
        self.places["example.cpp"] = block
        size = int(block.settings.get("ranks", 4))
        job = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        job["NCCLPP_JOB_ID"] = uuid.uuid4().hex
        if "nccl" in block.settings:
            job["NCCLPP_SIM_NCCL_VERSION"] = block.settings["nccl"]
        command = [str(self.examples), block.place]
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(self.start(command, {**job, "RANK": str(r)}, subprocess.PIPE))
                for r in range(size)
            ]
            printed = [rank.communicate(timeout=TIME_LIMIT) for rank in ranks]
        fails = "fails" in block.settings
        for number, (rank, (_, log)) in enumerate(zip(ranks, printed)):
            if rank.returncode not in (0, -signal.SIGKILL if fails else 0) or (log and not fails):
                raise Wrong(f"rank {number} ended with status {rank.returncode}, and logged\n{log}")
        return printed[0][0]

    def compare(self, block: Block, printed: str) -> None:
        printed = re.sub(rf"\b{re.escape(block.page.name)}:(\d+)", self.as_saved, printed)
        if block.language == "sh" and not block.output:
            return  # A page may leave out what a command prints.
        if not output.matches(block.output, printed, "any-order" in block.settings):
            raise Wrong(f"the page shows\n{block.output}\nbut it printed\n{printed}")

    def as_saved(self, place: re.Match[str]) -> str:
        """Turns a line of the page into that of the file in which a reader saves the block."""
        for name, block in self.places.items():
            line = int(place[1]) - block.line + 1
            if 0 < line <= block.text.count("\n"):
                return f"{name}:{line}"
        return place[0]


def check_excerpt(block: Block) -> None:
    """Its lines must be in the file that it names, in the same order."""
    source = Path(block.settings["from"])
    remaining = (line.strip() for line in manual.read(source).splitlines())
    for line in block.text.splitlines():
        if line.strip() and line.strip() not in remaining:
            raise Wrong(f"{source} does not have this line here:\n{line}")


def main(page: Path, programs: Path) -> int:
    problems, missing = [], []
    with tempfile.TemporaryDirectory() as folder:
        session = Session(Path(folder), programs.resolve())
        for block in manual.blocks(page):
            try:
                session.run(block)
            except (Wrong, subprocess.TimeoutExpired) as problem:
                problems.append(f"{block.place}: {problem}")
            except Missing as reason:
                missing.append(f"SKIPPED: {reason}")
        if not missing:
            problems += [f"{b.place}: no command follows it" for b in session.unused.values()]
    print(*(problems or missing), sep="\n")
    return 1 if problems else SKIPPED if missing else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
