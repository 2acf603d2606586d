"""MkDocs hooks. They add the navigation, the API reference, and the files that the manual links."""

from __future__ import annotations

import os
import re
from pathlib import Path

from api_reference import api_pages
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")
SELDOM_SOUGHT = ("internals/", "api/health/")
LANGUAGES = {".cu": "cuda", ".cuh": "cuda", ".txt": "cmake", "": "sh"}


def pages_in_order(folder: Path) -> list[str]:
    """A folder's index, the pages that it links in that order, and then the others."""
    names = sorted(page.name for page in folder.glob("*.md"))
    linked = [name for name in LINK.findall((folder / "index.md").read_text()) if name in names]
    ordered = dict.fromkeys(["index.md", *linked, *names])
    return [str((folder / name).relative_to(DOCS)) for name in ordered]


def api_navigation(pages: list[str]) -> list[object]:
    """The pages, with a section for each folder of headers."""
    folders: dict[str, list[str]] = {}
    for page in pages:
        folders.setdefault(os.path.dirname(page.removeprefix("api/")), []).append(page)
    return [*folders.pop(""), *({f"{name}/": inside} for name, inside in folders.items())]


def outside_manual(page: str, link: str) -> Path | None:
    """The file or folder that a page's link names, if it is in the repository but not in docs/."""
    target = ((DOCS / page).parent / link).resolve()
    in_repository = target.exists() and target.is_relative_to(ROOT)
    return target if in_repository and not target.is_relative_to(DOCS) else None


def source_uri(target: Path) -> str:
    return f"source/{target.relative_to(ROOT)}.md".replace("/.", "/")


def source_page(target: Path) -> str:
    if target.is_dir():
        language, text = "text", "".join(f"{item.name}\n" for item in sorted(target.iterdir()))
    else:
        language, text = LANGUAGES.get(target.suffix, target.suffix[1:]), target.read_text()
    settings = "---\nsearch: {exclude: true}\nhide: [toc]\n---\n"
    return f"{settings}# {target.relative_to(ROOT)}\n\n````{language}\n{text}````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = {
        target
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
        if (target := outside_manual(page.src_uri, link))
    }
    for target in linked:
        page = File.generated(config, source_uri(target), content=source_page(target))
        page.inclusion = InclusionLevel.NOT_IN_NAV
        files.append(page)

    reference = api_pages(ROOT)
    for uri, text in reference.items():
        files.append(File.generated(config, uri, content=text))
    config.nav = [
        {"Manual": pages_in_order(DOCS)},
        {"API reference": api_navigation(list(reference))},
        {"Internals": pages_in_order(DOCS / "internals")},
    ]
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Ranks the page in searches, and points links that leave the manual at the site's copies."""
    uri = page.file.src_uri
    if uri.startswith(SELDOM_SOUGHT):
        page.meta["search"] = {"boost": 0.1}

    def on_site(link: re.Match[str]) -> str:
        target = outside_manual(uri, link[0])
        return os.path.relpath(source_uri(target), Path(uri).parent) if target else link[0]

    return markdown if page.file.generated_by else LINK.sub(on_site, markdown)
