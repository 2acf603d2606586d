"""Prints the C++ blocks of the given Markdown files as one translation unit.

A ```cpp block is a run of statements, which may use the names in preamble.hpp. One that defines
main, or is fenced as ```cpp file-scope, goes into a namespace of its own. One fenced as
```cpp global goes into the global namespace.
"""

import re
import sys
from pathlib import Path
from textwrap import dedent

BLOCK = re.compile(r"^ *```(?:cpp|c\+\+)\b *(\S*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)


def wrap(code: str, kind: str, name: str) -> str:
    if kind == "global":
        return code.replace("int main(", f"int {name}(")
    if kind == "file-scope" or "int main(" in code:
        return f"namespace manual::{name} {{\n{code}}}\n"
    if kind:
        sys.exit(f"unknown kind of C++ block: {kind}")
    return f"namespace manual {{ auto {name}() {{\n{code}}} }}\n"


def main(pages: list[str]) -> None:
    includes = ['#include "preamble.hpp"']
    blocks: list[str] = []
    for page in pages:
        text = Path(page).read_text(encoding="utf-8")
        for match in BLOCK.finditer(text):
            line = text.count("\n", 0, match.start(2)) + 1
            code = dedent(match[2])
            includes += INCLUDE.findall(code)
            located = f'#line {line} "{page}"\n{INCLUDE.sub("", code)}'
            blocks.append(wrap(located, match[1], f"block_{len(blocks)}"))
    if not blocks:
        sys.exit("found no C++ block")
    print(*dict.fromkeys(includes), *blocks, sep="\n")
    print(f"{len(blocks)} blocks from {len(pages)} pages", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
