"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"(<!-- not run: .+ -->\n+)?^```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    line: int
    """The number of lines before the code."""
    runs: bool


def blocks(page, *languages):
    text = page.read_text()
    return [
        Block(each[2], each[3], text.count("\n", 0, each.start(3)), not each[1])
        for each in _FENCED.finditer(text)
        if each[2] in languages
    ]


def prose(page):
    return _FENCED.sub("", page.read_text())
