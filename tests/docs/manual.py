"""Reads the manual's code blocks. docs/contributing.md says how they are written and tested."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(
    r"^(?: *<!-- test: (?P<settings>[^\n]*) -->\n)?"
    r" *```(?P<language>[^\n]*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
SETTINGS = {"ranks", "nccl", "fails", "program", "file", "from", "status", "any-order", "not-run"}


@dataclass
class Block:
    page: Path  # from the top of the tree
    line: int  # of the first line of `text`
    language: str
    text: str
    settings: dict[str, str]
    output: str = ""  # the `text` block that follows it

    @property
    def place(self) -> str:
        return f"{self.page}:{self.line}"

    @property
    def is_compiled(self) -> bool:
        """Whether it is part of the one program that extract.py writes."""
        return self.language == "cpp" and not {"file", "from"} & self.settings.keys()


def pages() -> list[Path]:
    return [Path("README.md"), *sorted(p.relative_to(ROOT) for p in ROOT.glob("docs/**/*.md"))]


def read(path: Path) -> str:
    return (ROOT / path).read_text(encoding="utf-8")


def parse_settings(text: str, place: str) -> dict[str, str]:
    """Reads `ranks 2; fails`."""
    settings = dict(each.strip().partition(" ")[::2] for each in text.split(";") if each)
    if unknown := settings.keys() - SETTINGS:
        raise SystemExit(f"{place}: unknown settings {sorted(unknown)}")
    return settings


def blocks(page: Path) -> list[Block]:
    text = read(page)
    found: list[Block] = []
    for match in FENCE.finditer(text):
        line = text.count("\n", 0, match.start("text")) + 1
        settings = parse_settings(match["settings"] or "", f"{page}:{line}")
        block = Block(page, line, match["language"], dedent(match["text"]), settings)
        if block.language == "text" and not settings and found and not found[-1].output:
            found[-1].output = block.text
        else:
            found.append(block)
    return found
