"""Builds the manual as a site, in the folder that the argument names. `make docs` runs this.

It fails on a broken link, and on a name of tests/public that has no entry in the reference.
"""

import shutil
import sys
from pathlib import Path

import c_reference
import pages
import python_reference
from sphinx.cmd.build import build_main
from sphinx.util.inventory import InventoryFile

HERE = Path(__file__).resolve().parent


def write_sources(folder: Path) -> None:
    for name, text in (pages.pages() | python_reference.pages() | c_reference.pages()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for picture in pages.ROOT.glob("docs/*.svg"):
        shutil.copy(picture, folder / "docs")


def names_without_entry(site: Path) -> list[str]:
    kinds = InventoryFile.loads((site / "objects.inv").read_bytes(), uri="").data
    entries = {name for kind in kinds if kind.startswith(("c:", "py:")) for name in kinds[kind]}
    lists = [pages.ROOT / "tests/public" / name for name in ("c.txt", "python.txt")]
    return [name for path in lists for name in path.read_text().split() if name not in entries]


def main(folder: Path) -> None:
    sources, trees, site = folder / "sources", folder / "trees", folder / "html"
    for stale in filter(Path.exists, (sources, trees, site)):
        shutil.rmtree(stale)
    write_sources(sources)
    arguments = ["--quiet", "--fail-on-warning", "-c", HERE, "-d", trees, sources, site]
    if build_main(list(map(str, arguments))):
        sys.exit(f"Sphinx objects to the pages above. {sources} holds copies: fix the originals.")
    if missing := names_without_entry(site):
        sys.exit(f"These names of tests/public have no entry in the reference: {' '.join(missing)}")
    print(f"The manual is at {site / 'index.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
