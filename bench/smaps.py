"""How much memory a process takes."""

from pathlib import Path


def kibibytes(pid: int, *fields: str) -> int:
    """The sum of those fields of its smaps_rollup."""
    rows = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    sizes = {name: size for name, size, *_ in rows}
    return sum(int(sizes[f"{field}:"]) for field in fields)
