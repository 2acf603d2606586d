"""Checks the rules of include/ncclpp that no compiler enforces."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent / "include" / "ncclpp"
LAYERS = ["core", "collectives", "cuda", "watch", "diagnosis", "comm"]
LAYERS += ["net", "bootstrap", "job", "health"]
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)
DEFINE = re.compile(r"^\s*#\s*define\s+(\w+)", re.MULTILINE)

# Everything that ncclpp.hpp includes must stay cheap, and need only CUDA's runtime and NCCL.
HEAVY = re.compile(r"(regex|iostream|sstream|filesystem|random|future|mpi\.h|nvml\.h)$|fmt/")
SOCKETS = re.compile(r"sys/socket\.h|netdb\.h|netinet/")


def problems(header: Path) -> Iterator[str]:
    text = header.read_text(encoding="utf-8")
    layer = layer_of(header.relative_to(ROOT).as_posix())
    in_core = layer in LAYERS[:-1] or layer == "ncclpp.hpp"
    if "#pragma once" not in text:
        yield "has no #pragma once"
    for macro in DEFINE.findall(text):
        if not macro.startswith("NCCLPP_"):
            yield f"defines {macro}, which lacks the prefix NCCLPP_"
    for bracket, name in INCLUDE.findall(text):
        if bracket == '"':
            yield f'includes "{name}": use <ncclpp/...>'
        if in_core and HEAVY.match(name):
            yield f"includes <{name}>, which the core does without"
        if layer not in ("net", "bootstrap") and SOCKETS.match(name):
            yield f"includes <{name}>, but only net/ and bootstrap/ have sockets"
        if name == "ncclpp/job/placement.hpp":
            continue  # A plain public struct, which bootstrap fills in.
        if name.startswith("ncclpp/") and (in_core or layer in LAYERS):
            if layer_of(name.removeprefix("ncclpp/")) not in visible_from(layer):
                yield f"includes <{name}> from a higher layer"


def layer_of(path: str) -> str:
    return path.removeprefix("detail/").split("/")[0]


def visible_from(layer: str) -> list[str]:
    if layer == "ncclpp.hpp":
        return LAYERS[:-1]
    if layer == "health":
        return [*LAYERS, "ncclpp.hpp", "fmt.hpp"]
    return LAYERS[: LAYERS.index(layer) + 1]


def main() -> int:
    headers = sorted(ROOT.rglob("*.[hi]pp"))
    found = [f"{header} {problem}" for header in headers for problem in problems(header)]
    print(*found, f"{len(headers)} headers, {len(found)} problems", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
