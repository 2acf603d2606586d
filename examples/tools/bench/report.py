#!/usr/bin/env python3
"""Turns the output of `ncclpp-bench --json` into a Markdown table or an SVG chart.

report.py table runs/*.json              the runs of --overhead
report.py chart runs/*.json > chart.svg  the same, or the bus bandwidth of a sweep over sizes

A chart needs matplotlib.
"""

from __future__ import annotations

import argparse
import io
import json
import math
import re
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

VERSION = 1
UNITS = {"ratio": "{:.3f}", "ns": "{:+.0f} ns", "us": "{:+.2f} µs"}
# What editing by hand or pasting leaves outside the strings: code fences, comments, last commas.
NOT_JSON = re.compile(r'("(?:\\.|[^"\\])*")|```\w*|//[^\r\n]*|,(?=\s*[]}])')
UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Unusable(Exception):
    """The input holds no figure that may be shown."""


@dataclass
class Value:
    """A part of a file. It knows where it is, to say so if it is not of the kind that is read."""

    content: object
    file: Path
    place: str = ""

    def is_not(self, wanted: str) -> Unusable:
        found = json.dumps(self.content)[:40]
        return Unusable(f"{self.file}: {self.place} should be {wanted}, but is {found}")

    def __getitem__(self, key: str) -> Value:
        place = f"{self.place}.{key}".lstrip(".")
        if not isinstance(self.content, dict):
            raise self.is_not("an object")
        if key not in self.content:
            raise Unusable(f"{self.file}: {place} is missing")
        return Value(self.content[key], self.file, place)

    def items(self) -> list[Value]:
        if not isinstance(self.content, list) or not self.content:
            raise self.is_not("a list with something in it")
        return [Value(each, self.file, f"{self.place}[{i}]") for i, each in enumerate(self.content)]

    def number(self) -> float:
        if isinstance(self.content, (int, float, str)) and not isinstance(self.content, bool):
            with suppress(ValueError, OverflowError):
                if abs(number := float(self.content)) < 1e30:
                    return number
        raise self.is_not("a number")

    def text(self) -> str:
        if not isinstance(self.content, str):
            raise self.is_not("text")
        return " ".join(UNPRINTABLE.sub(" ", unicodedata.normalize("NFC", self.content)).split())

    def keyword(self) -> str:
        return unicodedata.normalize("NFKC", self.text()).lower().rstrip(".")

    def one_of(self, *choices: str) -> str:
        if self.keyword() not in choices:
            raise self.is_not(" or ".join(choices))
        return self.keyword()

    def is_true(self) -> bool:
        if not isinstance(self.content, bool):
            raise self.is_not("true or false")
        return self.content


def load(path: Path) -> Value:
    try:
        data = path.read_bytes()
        content = json.loads(NOT_JSON.sub(r"\1", data.decode(json.detect_encoding(data))))
    except OSError as problem:
        raise Unusable(f"{path}: {problem.strerror}") from problem
    except (ValueError, RecursionError) as problem:
        raise Unusable(f"{path} is {f'not JSON: {problem}' if data else 'empty'}") from problem
    if not isinstance(content, dict) or content.get("format") != "ncclpp-bench":
        raise Unusable(f"{path} is not from ncclpp-bench --json")
    document = Value(content, path)
    if (version := document["version"].number()) != VERSION:
        raise Unusable(f"{path} has version {version:g}, and this reads {VERSION}")
    if document["machine"]["simulator"].is_true():
        raise Unusable(f"{path} is from the simulator, whose times mean nothing")
    if not document["machine"]["optimized"].is_true():
        raise Unusable(f"{path} is from a build without optimisation")
    return document


def mode(document: Value) -> str:
    return document["mode"].one_of("overhead", "collectives")


def hardware(documents: list[Value]) -> str:
    found = set()
    for machine in (document["machine"] for document in documents):
        gpu = machine["ranks"].items()[0]["gpu"].text()
        processor, nccl, cuda, compiler = (
            machine[key].text() for key in ("processor", "nccl", "cuda", "compiler")
        )
        found.add(f"{gpu}, {processor}, NCCL {nccl}, CUDA {cuda}, {compiler}")
    if len(found) > 1:
        raise Unusable("the runs are from different machines: " + "; ".join(sorted(found)))
    return found.pop()


@dataclass
class Row:
    """One measure of --overhead, in each run."""

    title: str
    unit: str
    runs: list[Value]

    def each(self, field: str) -> list[float]:
        return [run[field]["median"].number() for run in self.runs]

    def with_range(self, field: str) -> str:
        values = self.each(field)
        middle, low, high = (UNITS[self.unit].format(pick(values)) for pick in (median, min, max))
        return f"{middle} ({low} to {high})"

    def is_against_raw(self) -> bool:
        """Other ratios have no limit, or one below 1 because their baseline is a slower rival."""
        limit = self.runs[0]["must"]
        return self.unit == "ratio" and limit.content is not None and limit.number() >= 1


def overhead_rows(documents: list[Value]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for document in documents:
        if mode(document) != "overhead":
            raise Unusable(f"{document.file} is a sweep, and this needs runs of --overhead only")
        for row in document["rows"].items():
            title, unit = row["title"].text(), row["unit"].one_of(*UNITS)
            if not title:
                raise row["title"].is_not("the name of a measure")
            rows.setdefault((title, unit), Row(title, unit, [])).runs.append(row)
    return list(rows.values())


def duration(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.3g} µs"
    return f"{microseconds / 1000:.4g} ms"


def table(documents: list[Value]) -> str:
    heading = ["Measure", "Baseline", "ncclpp", "Result (range)", "Raw against raw", "Runs"]
    lines = [heading, ["---"] * len(heading)]
    for row in overhead_rows(documents):
        times = [duration(median(row.each(field))) for field in ("baseline_us", "ncclpp_us")]
        results = [row.with_range(field) for field in ("result", "control")]
        lines.append([row.title.replace("|", r"\|"), *times, *results, str(len(row.runs))])
    return f"{hardware(documents)}.\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def new_chart(title: str, subtitle: str, inches_high: float) -> Any:
    """Returns matplotlib's axes. It is imported here, so that a table needs none."""
    try:
        from matplotlib import pyplot  # type: ignore[import-not-found, unused-ignore]
    except ImportError as problem:
        raise Unusable("a chart needs matplotlib: python3 -m pip install matplotlib") from problem
    pyplot.switch_backend("svg")
    # Text stays text, and the same runs give the same file.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "ncclpp", "text.parse_math": False}
    pyplot.style.use(["default", "tableau-colorblind10", settings])
    figure, axes = pyplot.subplots(figsize=(11, inches_high), layout="constrained")
    figure.suptitle(f"{title}\n{subtitle}", x=0.01, horizontalalignment="left")
    axes.grid(color="0.9")
    return axes


def svg(axes: Any) -> str:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue().rstrip()


def overhead_chart(documents: list[Value]) -> str:
    rows = [row for row in overhead_rows(documents) if row.is_against_raw()]
    if not rows:
        raise Unusable("no row is a ratio to raw NCCL")
    title = "Time with ncclpp, where raw NCCL takes 1"
    axes = new_chart(title, hardware(documents), 1.3 + 0.33 * len(rows))
    for field, offset, style in (
        ("control", 0.2, {"label": "raw against raw", "color": "grey", "markersize": 4}),
        ("result", -0.1, {"label": "ncclpp, one dot a run", "color": "C0", "alpha": 0.7}),
    ):
        dots = [(value, i + offset) for i, row in enumerate(rows) for value in row.each(field)]
        axes.plot(*zip(*dots), "o", gid=field, **style)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    return svg(axes)


def size_text(size: float, _place: int) -> str:
    power = min(max(int(math.log2(size)) // 10, 0), 4)
    return f"{size / 1024**power:g}{['', 'K', 'M', 'G', 'T'][power]}"


def bandwidth_chart(documents: list[Value]) -> str:
    curves: dict[str, list[tuple[float, float]]] = {}
    for document in documents:
        ranks = len(document["machine"]["ranks"].items())
        if document["machine"]["shared_gpu"].is_true() or ranks == 1:
            raise Unusable("a chart of bandwidth needs several ranks, each with a GPU of its own")
        for row in (row for row in document["rows"].items() if row["bytes"].number() >= 1):
            words = [row[key].keyword() for key in ("collective", "type", "op")]
            words.append(f"root {row['root'].number():g}")
            name = " ".join(word for word in words if word not in ("none", "root -1"))
            point = (row["bytes"].number(), row["out_of_place"]["busbw"].number())
            curves.setdefault(f"{name}, {ranks} ranks", []).append(point)
    if not curves:
        raise Unusable("no size is above 0")
    title = "Bus bandwidth, out of place"
    axes = new_chart(title, hardware(documents), max(5, 1.5 + 0.22 * len(curves)))
    for index, (name, curve) in enumerate(curves.items()):
        marker = "os^D"[index // 10 % 4]  # There are ten colours.
        axes.plot(*zip(*sorted(curve)), marker=marker, label=name, gid=f"curve{index}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(size_text)
    axes.set(xlabel="Size in bytes", ylabel="GB/s", ylim=(0, None))
    return svg(axes)


def chart(documents: list[Value]) -> str:
    if all(mode(document) == "collectives" for document in documents):
        return bandwidth_chart(documents)
    return overhead_chart(documents)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("form", choices=["table", "chart"])
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    arguments = parser.parse_args()
    try:
        documents = [load(path) for path in arguments.files]
        text = table(documents) if arguments.form == "table" else chart(documents)
    except Unusable as problem:
        sys.exit(f"error: {problem}")
    try:
        # print() would succeed if standard output is closed.
        with open(1, "w", encoding="utf-8", closefd=False) as output:
            output.write(text + "\n")
    except OSError as problem:
        sys.exit(f"error: cannot write standard output: {problem.strerror}")


if __name__ == "__main__":
    main()
