"""Checks that the reference is complete, and that every link to a page leads somewhere."""

import os
import re
import unittest
from pathlib import Path

import manual
import output

SOURCES = ("include/ncclpp", "examples", "cmake", "tests/sim")
REFERENCE = Path("docs/reference.md")


def text_under(*folders: str) -> str:
    files = [path for folder in folders for path in (manual.ROOT / folder).rglob("*")]
    return "\n".join(path.read_text(errors="replace") for path in files if path.is_file())


def prose(page: Path) -> str:
    return manual.FENCE.sub("", manual.read(page))


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Reference(unittest.TestCase):
    def check_listed(self, names: list[str], known: str) -> None:
        self.assertIn(known, names, "this test no longer finds the names in the source")
        rows = re.findall(r"^\|([^|]*)", manual.read(REFERENCE), re.MULTILINE)
        listed = set(re.findall(r"`(\w+)`", "".join(rows)))
        self.assertEqual(sorted(set(names) - listed), [], f"these have no row in {REFERENCE}")

    def test_options(self) -> None:
        header = manual.read(Path("include/ncclpp/options.hpp"))
        body = re.sub(r"//.*", "", header.partition("\nstruct options {")[2].partition("\n};")[0])
        self.check_listed(re.findall(r"(\w+)\s*(?:=[^;]*|\{[^;]*)?;", body), "history_size")

    def test_variables(self) -> None:
        code = text_under("include/ncclpp", "examples/tools", "tests/sim/src")
        self.check_listed(re.findall(r'"(NCCLPP_\w*[A-Z])"', code), "NCCLPP_TIMEOUT")

    def test_cmake_options(self) -> None:
        code = manual.read(Path("CMakeLists.txt")) + text_under("cmake", "examples/tools")
        names = re.findall(r"(?:option\(|ncclpp_part\(|set\((?=.* CACHE ))(NCCLPP_\w+)", code)
        self.check_listed(names, "NCCLPP_GPU")

    def test_errors(self) -> None:
        code = text_under("include/ncclpp")
        self.check_listed(re.findall(r"class (?:\w+ )?(\w*error) : ", code), "size_error")


class Links(unittest.TestCase):
    def test_between_pages(self) -> None:
        broken = []
        for page in manual.pages():
            for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
                target = Path(os.path.normpath(page.parent / path)) if path else page
                if not (manual.ROOT / target).exists() or anchor and anchor not in anchors(target):
                    broken.append(f"{page}: {path}#{anchor}")
        self.assertEqual(broken, [])

    def test_from_sources(self) -> None:
        named = set(re.findall(r"\bdocs/[\w/-]+\.md", text_under(*SOURCES)))
        self.assertEqual([name for name in named if not (manual.ROOT / name).exists()], [])


class Output(unittest.TestCase):
    def test_what_may_differ(self) -> None:
        self.assertTrue(output.matches("a (node7, pid 1)\n  b\n", "a (vm, pid 23) b\n"))
        self.assertTrue(output.matches("a\n...\nd\n", "a\nb\nc\nd\n"))
        self.assertTrue(output.matches("a\nb\n", "b\na\n", any_order=True))

    def test_what_may_not(self) -> None:
        for printed in ("", "a 1\n", "b\na 1\n", "a 10\nb\n", "a 1\nb\nb\n"):
            self.assertFalse(output.matches("a 1\nb\n", printed), printed)
        self.assertFalse(output.matches("a\nb\n", "b\na\na\n", any_order=True))


if __name__ == "__main__":
    unittest.main()
