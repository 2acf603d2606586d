"""Compares what an example printed with what the manual shows."""

import re

# What differs from run to run.
VARYING = [
    (re.compile(r"\([\w.-]+, pid \d+"), "(HOST, pid PID"),
    (re.compile(r"[\d.]+ m?s ago"), "TIME ago"),
]


def lines_of(text: str) -> list[str]:
    """An indented line continues the one before it, so the manual may wrap a long one."""
    lines = [" ".join(line.split()) for line in re.split(r"\n(?! )", text) if line.strip()]
    for pattern, replacement in VARYING:
        lines = [pattern.sub(replacement, line) for line in lines]
    return lines


def matches(shown: str, printed: str, any_order: bool = False) -> bool:
    """In ordered output, `...` stands for any text."""
    if any_order:
        return sorted(lines_of(shown)) == sorted(lines_of(printed))
    pieces = "\n".join(lines_of(shown)).split("...")
    pattern = ".*".join(re.escape(piece.strip()) for piece in pieces)
    return re.fullmatch(pattern, "\n".join(lines_of(printed)), re.DOTALL) is not None
