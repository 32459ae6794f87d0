"""The code blocks of the README and of docs/."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str
    excuse: str | None  # From `<!-- not run: ... -->`, just before it.
    rest: str  # Of its section.

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks(page):
    text = page.read_text()
    lines, before = text.splitlines(), ""
    for token in MarkdownIt().parse(text):
        if token.type in ("fence", "code_block"):
            excuse = re.fullmatch(r"<!-- not run: (.*) -->\s*", before)
            rest = "\n".join(lines[token.map[1] :]).partition("\n## ")[0]
            yield Block(
                page, token.map[0] + 1, token.info, token.content, excuse and excuse[1], rest
            )
        before = token.content
