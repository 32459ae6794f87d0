"""The Markdown pages, as the site needs them.

The pages are written to be read in a checkout, so their links also lead to source files and
folders. Each of those gets a page that shows it. The README is the site's front page, and its
section "Documentation" gives the table of contents.
"""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADERS = ROOT / "include/towline"
LINK = re.compile(r"(?<=\]\()(?!https:)[^)#\s]+")
LANGUAGES = {".c": "c", ".h": "c", ".py": "python", ".sh": "sh"}


def name_of(path: Path) -> Path:
    """The page that stands for a file or folder of the checkout."""
    if path == ROOT / "README.md":
        return ROOT / "index.md"
    if path == HEADERS:
        return ROOT / "reference/c.rst"
    if path.parent == HEADERS:
        return ROOT / f"reference/c/{path.stem}.rst"
    if path.is_dir():
        return path / "README.md"
    return path if path.suffix in (".md", ".svg") else path.with_name(f"{path.name}.md")


def listing(path: Path) -> str:
    return f"``````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}``````\n"


def text_of(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_file():
        return title + listing(path)
    readme = path / "README.md"
    files = sorted(file for file in path.iterdir() if file.suffix in LANGUAGES)
    head = readme.read_text() if readme.exists() else title
    return head + "".join(f"\n## `{file.name}`\n\n{listing(file)}" for file in files)


def contents(readme: str) -> str:
    sections = re.split(r"^### (.*)", readme.partition("\n## Documentation\n")[2], flags=re.M)[1:]
    parts = {
        caption: re.findall(r"^\| \[[^]]*\]\(([^)#]*)\.md\)", table, re.MULTILINE)
        for caption, table in zip(sections[::2], sections[1::2], strict=True)
    }
    parts["Reference"][:0] = ["reference/python", "reference/c"]
    return "".join(
        "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *names, "```\n"])
        for caption, names in parts.items()
    )


def pages() -> dict[str, str]:
    """The text of each page that the README leads to, by the page's path in the site."""
    found: dict[str, str] = {}
    waiting = [ROOT / "README.md"]

    def follow(link: str, page: Path) -> str:
        target = (page.parent / link).resolve()
        if not target.exists():
            return link  # Sphinx reports it, with its page and line.
        if target.name == "README.md" and target.parent != ROOT:
            target = target.parent
        if name_of(target).suffix == ".md":
            waiting.append(target)
        return os.path.relpath(name_of(target), page.parent)

    while waiting:
        page = name_of(path := waiting.pop())
        name = str(page.relative_to(ROOT))
        if name in found:
            continue
        text = text_of(path)
        if path.is_dir() or path.suffix == ".md":
            text = LINK.sub(lambda link, page=page: follow(link[0], page), text)
        # Examples and source files are reached by links, and are not in the table of contents.
        found[name] = text if path.suffix == ".md" else f"---\norphan: true\n---\n{text}"
    found["index.md"] += contents(found["index.md"])
    return found
