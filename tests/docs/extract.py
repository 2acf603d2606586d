"""extract.py FILE: writes the manual's C++ as one translation unit, for runner.cpp to run."""

import re
import sys
from pathlib import Path

import manual

INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
START_OF_BODY = "// In a function:\n"


def located(code: str, block: manual.Block, lines_before: int = 0) -> str:
    return f'#line {block.line + lines_before} "{block.page}"\n{INCLUDE.sub("", code)}'


def translate(block: manual.Block, name: str) -> str:
    if "program" in block.settings:
        # Only the real main may end without a return, and only it is found by name.
        code = block.text.replace("int main(", "int program(")
        code = re.sub(r"\}\s*$", "return 0; }\n", code)
        code = code.replace("\n} catch", "\nreturn 0; } catch")
        return (
            f"namespace {name} {{\n{located(code, block)}"
            f'const manual::example entry{{"{block.place}", program}};\n}}\n'
        )
    definitions, marker, body = block.text.rpartition(START_OF_BODY)
    return (
        f"{located(definitions, block)}"
        f"struct {name} : manual::fragment {{ void run() {{\n"
        f"{located(body, block, (definitions + marker).count(chr(10)))}}} }};\n"
        f'const manual::example {name}_entry{{"{block.place}", manual::run_fragment<{name}>}};\n'
    )


def main(output: Path) -> None:
    blocks = [b for page in manual.pages() for b in manual.blocks(page) if b.is_compiled]
    includes = [line for block in blocks for line in INCLUDE.findall(block.text)]
    parts = [
        '#include "preamble.hpp"',
        *dict.fromkeys(includes),
        *(translate(block, f"block_{n}") for n, block in enumerate(blocks)),
    ]
    output.write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
