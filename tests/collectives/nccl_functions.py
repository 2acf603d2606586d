"""Checks that the manual's table has a row for every function that an nccl.h declares.

Usage: nccl_functions.py NCCL_HEADER TABLE
"""

import re
import sys
from pathlib import Path

COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
STRING = re.compile(r'"[^"\n]*"')
# A name before a parenthesis, unless it is the return type of a pointer to a function.
DECLARATION = re.compile(r"\b(nccl[A-Z]\w*)\s*\((?!\s*\*)")
ROW = re.compile(r"^\|([^|\n]*)\|\s*[^|\s][^\n]*\|$", re.MULTILINE)


def declared_in(header: str) -> set[str]:
    return set(DECLARATION.findall(STRING.sub("", COMMENT.sub("", header))))


def listed_in(table: str) -> set[str]:
    """The names in the first cell of each row whose second is not empty."""
    return {name for cell in ROW.findall(table) for name in re.findall(r"`(\w+)`", cell)}


def main(header: Path, table: Path) -> int:
    declared = declared_in(header.read_text(encoding="utf-8"))
    if not {"ncclAllReduce", "ncclGetErrorString"} <= declared:
        print(f"cannot find the declarations in {header}")
        return 1
    missing = sorted(declared - listed_in(table.read_text(encoding="utf-8")))
    for name in missing:
        print(f"{table} lacks {name}: give its form in ncclpp, or the reason that it has none")
    print(f"{header} declares {len(declared)} functions, of which {len(missing)} are not listed")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
