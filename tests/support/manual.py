"""The README and the pages under docs/, taken apart: their examples, commands, links and tables."""

import collections
import functools
import re
import shlex
from pathlib import Path
from typing import NamedTuple

# rich brings it.
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


class Block(NamedTuple):
    path: Path
    line: int
    language: str
    text: str

    def run(self, /, **given):
        """Returns its globals. Tracebacks, and Triton, read its source from the page itself."""
        names = {"__name__": "example", **given}
        exec(compile("\n" * self.line + self.text, str(self.path), "exec"), names)
        return names

    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


class Page(NamedTuple):
    anchors: list[str]
    blocks: list[tuple[str, Block]]  # each with the anchor above it
    links: list[str]
    spans: list[str]  # of inline code
    rows: list[tuple[str, list[str]]]  # the cells of each row of a table, with the anchor above it


@functools.cache
def read(path):
    page, tokens = Page([], [], [], [], []), MarkdownIt().enable("table").parse(path.read_text("utf-8"))
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            page.blocks.append((page.anchors[-1], Block(path, token.map[0] + 1, token.info, token.content)))
        elif token.type == "tr_open":
            page.rows.append((page.anchors[-1], []))
        elif token.type == "inline":
            if before.type == "heading_open":
                page.anchors.append(re.sub(r"[^\w -]", "", token.content).lower().replace(" ", "-"))
            elif before.type == "td_open":
                page.rows[-1][1].append(token.content)
            page.spans.extend(each.content for each in token.children if each.type == "code_inline")
            page.links.extend(
                each.attrs[key] for each in token.children for key in ("href", "src") if key in each.attrs
            )
    return page


@functools.cache
def blocks(language):
    """By "page#anchor". A section's second block is "page#anchor/2"."""
    found, counts = {}, collections.Counter()
    for page, path in PAGES.items():
        for anchor, block in read(path).blocks:
            if block.language == language:
                counts[name := f"{page}#{anchor}"] += 1
                found[name if counts[name] == 1 else f"{name}/{counts[name]}"] = block
    return found


def table(section):
    """The rows under "page#anchor", without their headings."""
    page, _, anchor = section.partition("#")
    return [cells for above, cells in read(PAGES[page]).rows if above == anchor and cells]


def code_in(text):
    return re.findall("`(.+?)`", text)
