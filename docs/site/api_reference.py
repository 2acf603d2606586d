"""Turns the headers' Doxygen comments into Markdown, with a page for each header."""

from __future__ import annotations

import html
import itertools
import os
import re
import subprocess
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from mkdocs.exceptions import PluginError

LINE_WIDTH = 84


@dataclass
class Entity:
    """A class, function, variable, alias, enumeration or macro, and a class's public members."""

    xml: Element
    name: str
    members: list[Entity] = field(default_factory=list)

    @property
    def header(self) -> str:
        return self.location("file").removeprefix("ncclpp/")

    @property
    def line(self) -> int:
        return int(self.location("line"))

    def location(self, part: str) -> str:
        return next(self.xml.iterfind("location")).attrib[part]


def run_doxygen(root: Path) -> list[Element]:
    """Doxygen's classes, namespaces and files. Any warning of its is an error."""
    with tempfile.TemporaryDirectory() as output:
        settings = (root / "docs/Doxyfile").read_text() + (
            f'OUTPUT_DIRECTORY = "{output}"\n'
            "GENERATE_HTML = NO\nGENERATE_XML = YES\nXML_PROGRAMLISTING = NO\n"
        )
        try:
            subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise PluginError(f"The API reference needs a clean run of Doxygen: {error}") from None
        documents = [ElementTree.parse(file) for file in sorted(Path(output).glob("xml/*.xml"))]
    return [compound for document in documents for compound in document.iterfind("compounddef")]


def text_of(parent: Element, path: str = ".") -> str:
    """C++ from Doxygen, with the spaces where the headers have them."""
    found = parent.find(path)
    text = " ".join("".join(found.itertext()).split()) if found is not None else ""
    text = re.sub(r"(?<=\w)< ", "<", text).replace(" >", ">")
    text = re.sub(r" (&&?|\*+)(\.\.\.)? ?(?=\w|$|[,)>])", r"\1\2 ", text)
    return re.sub(r" (?=[,)])|(?<=[&*]) (?=>)", "", text).strip()


def public_members(compound: Element) -> list[Entity]:
    members = compound.iterfind("sectiondef/memberdef[@prot='public']")
    return [Entity(each, text_of(each, "name")) for each in members if each.get("kind") != "friend"]


def entities_of(compound: Element) -> list[Entity]:
    """What a compound declares outside any class."""
    name = text_of(compound, "compoundname")
    if compound.get("kind") in ("class", "struct"):
        # Doxygen also lists the constructors that a class inherits.
        own = compound.attrib["id"]
        members = [each for each in public_members(compound) if own in each.xml.attrib["id"]]
        members.sort(key=lambda member: member.line)
        found = [Entity(compound, name, members)] if compound.get("prot") == "public" else []
    else:
        found = public_members(compound)
    for entity in found:
        if compound.get("kind") == "namespace":
            entity.name = f"{name}::{entity.name}"
        entity.name = entity.name.removeprefix("ncclpp::")
    return found


def template_line(xml: Element) -> str:
    """Leaves out the unnamed parameters that only constrain an overload."""
    parameters = [
        " ".join(filter(None, [text_of(each, "type"), text_of(each, "declname")]))
        + (f" = {default}" if (default := text_of(each, "defval")) else "")
        for each in xml.iterfind("templateparamlist/param")
        if each.find("declname") is not None or re.match("class |typename ", text_of(each, "type"))
    ]
    return f"template <{', '.join(parameters)}>\n" if parameters else ""


def declaration(entity: Entity) -> str:
    xml, kind = entity.xml, entity.xml.get("kind")
    name = text_of(xml, "name") or entity.name.rpartition("::")[2]
    if kind in ("class", "struct"):
        bases = [text_of(base) for base in xml.iterfind("basecompoundref[@prot='public']")]
        shown = ", ".join(each.removeprefix("ncclpp::") for each in bases if "detail::" not in each)
        return f"{template_line(xml)}{kind} {name}" + (f" : public {shown};" if shown else ";")
    if kind == "enum":
        return f"enum {'class ' if xml.get('strong') == 'yes' else ''}{name};"
    if kind == "typedef":
        return f"{template_line(xml)}using {name} = {text_of(xml, 'type')};"
    if kind == "define":
        return f"#define {name} {text_of(xml, 'initializer')}"

    words = [word for word in ("static", "explicit") if xml.get(word) == "yes"]
    arguments = re.sub(r" ?(?<![=!<>])=(?!=) ?", " = ", text_of(xml, "argsstring"))
    line = " ".join([*words, text_of(xml, "type"), name + arguments]).replace("  ", " ").strip()
    initializer = text_of(xml, "initializer")
    line += f" {initializer};" if initializer.startswith("=") else f"{initializer};"
    line = line.replace("(* ", "(*").replace("const &&", "const&&").replace(")&", ") &")
    # Lines break only after commas.
    joined = re.sub(r"(?<!,) ", "\0", line)
    lines = textwrap.wrap(joined, LINE_WIDTH, subsequent_indent="    ", break_long_words=False)
    return template_line(xml) + "\n".join(lines).replace("\0", " ")


@dataclass
class Section:
    """What comes under one heading: a name's overloads, or declarations that share a comment."""

    names: list[str]
    anchor: str
    groups: list[list[Entity]]  # Each has one comment.


def sections_of(entities: list[Entity], owner: str = "") -> list[Section]:
    """Keeps the header's order, on which comments such as "The same, in place" rely."""

    def comment(entity: Entity) -> str:
        text = text_of(entity.xml, "briefdescription") + text_of(entity.xml, "detaileddescription")
        return text if text and not entity.members else entity.xml.attrib["id"]

    def names_in(group: list[Entity]) -> list[str]:
        return list(dict.fromkeys(entity.name for entity in group))

    sections: list[Section] = []
    groups = [list(group) for _, group in itertools.groupby(entities, comment)]
    for names, overloads in itertools.groupby(groups, names_in):
        anchor = re.sub(r"\W+", "-", f"{owner}::{names[0]}").strip("-")
        while any(section.anchor == anchor for section in sections):
            anchor += "-"
        sections.append(Section(names, anchor, list(overloads)))
    return sections


class Reference:
    """Writes the pages, with links between them."""

    def __init__(self, compounds: list[Element]) -> None:
        self.files = {
            next(each.iterfind("location")).attrib["file"].removeprefix("ncclpp/"): each
            for each in compounds
            if each.get("kind") == "file"
        }
        entities = [entity for compound in compounds for entity in entities_of(compound)]
        entities.sort(key=lambda entity: ("/" in entity.header, entity.header, entity.line))
        self.headers = {
            header: list(inside)
            for header, inside in itertools.groupby(entities, lambda entity: entity.header)
        }
        self.places: dict[str, tuple[str, str]] = {}  # From Doxygen's id to a header and an anchor.
        for header, inside in self.headers.items():
            self.add_places(header, inside)

    def add_places(self, header: str, entities: list[Entity], owner: str = "") -> None:
        for section in sections_of(entities, owner):
            for entity in itertools.chain(*section.groups):
                self.places[entity.xml.attrib["id"]] = header, section.anchor
                self.add_places(header, entity.members, entity.name)

    def link(self, label: str, identity: str, page: str) -> str:
        if identity not in self.places:
            return label
        header, name = self.places[identity]
        return f"[{label}]({os.path.relpath(f'{header}.md', Path(page).parent)}#{name})"

    def markdown(self, xml: Element, page: str) -> str:
        if xml.tag in ("verbatim", "programlisting"):
            return f"\n\n```cpp\n{textwrap.dedent(''.join(xml.itertext())).strip()}\n```\n\n"
        if xml.tag == "computeroutput":
            return f"`{''.join(xml.itertext())}`"

        def plain(text: str | None) -> str:
            return re.sub(r"[*\[\]]", r"\\\g<0>", html.escape(text or "", quote=False))

        inside = plain(xml.text) + "".join(self.markdown(x, page) + plain(x.tail) for x in xml)
        if xml.tag == "ref":
            return self.link(inside, xml.attrib["refid"], page)
        forms = {"emphasis": "*{}*", "bold": "**{}**", "para": "{}\n\n", "listitem": "\n\n- {}"}
        return forms.get(xml.tag, "{}").format(inside.strip())

    def description(self, xml: Element, page: str) -> str:
        """Doxygen cuts a comment after its first sentence, and this joins it again."""
        brief, rest = (
            self.markdown(next(xml.iterfind(f"{part}description")), page)
            for part in ("brief", "detailed")
        )
        return brief + ("\n\n" if rest.startswith("```") else " ") + rest

    def entry(self, group: list[Entity], page: str) -> str:
        xml = group[0].xml
        code = "\n".join(declaration(entity) for entity in group)
        parts = [f"```cpp\n{code}\n```", self.description(xml, page).strip()]
        for base in xml.iterfind("basecompoundref[@refid]"):
            name = f"`{text_of(base).removeprefix('ncclpp::')}`"
            parts.append(f"It has the members of {self.link(name, base.attrib['refid'], page)}.")
        values = [
            f"- `{text_of(value, 'name')}`: {self.description(value, page).strip()}".rstrip(": ")
            for value in xml.iterfind("enumvalue")
        ]
        return "\n\n".join([*parts, "\n".join(values)]) + "\n\n"

    def body(self, entities: list[Entity], page: str, owner: str = "") -> str:
        text = ""
        for section in sections_of(entities, owner):
            names = ", ".join(section.names).replace("*", "&#42;")
            heading = f"### {owner}::{names}" if owner else f"## {names}"
            text += f'{heading} {{#{section.anchor} data-toc-label="{names}"}}\n\n'
            for group in section.groups:
                text += self.entry(group, page) + self.body(group[0].members, page, group[0].name)
        return text

    def header_page(self, header: str) -> str:
        return (
            f"---\ntitle: {Path(header).name}\n---\n# ncclpp/{header}\n\n"
            f"{self.description(self.files[header], header).strip()}\n\n"
            + self.body(self.headers[header], header)
        )

    def index_page(self) -> str:
        text = (
            "# API reference\n\nThese pages are made from the comments in the headers. Names are "
            "in the namespace `ncclpp`. A class `basic_x` is a template over the `Api`, and `x` is "
            "its usual form.\n\n| Header | Declares |\n|---|---|\n"
        )
        for header, entities in self.headers.items():
            names = {each.name: each.xml.attrib["id"] for each in entities}
            links = (self.link(f"`{name}`", identity, "index") for name, identity in names.items())
            text += f"| [{header}]({header}.md) | {', '.join(links)} |\n"
        return text


def api_pages(root: Path) -> dict[str, str]:
    """The text of each page, by its path in the site. The index comes first."""
    reference = Reference(run_doxygen(root))
    pages = {f"api/{header}.md": reference.header_page(header) for header in reference.headers}
    return {"api/index.md": reference.index_page(), **pages}
