"""Figures and tables, as the commands print them."""

from collections.abc import Sequence


def scaled(value: float, units: Sequence[str]) -> str:
    """Three digits of `value`, in the one of `units` (each 1000 of the last) that suits it."""
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= 1000
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f} {unit}"


def format_time(seconds: float) -> str:
    return scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def format_speed(bytes_per_second: float) -> str:
    return scaled(bytes_per_second, ("B/s", "kB/s", "MB/s", "GB/s"))


def format_size(size: int) -> str:
    """Exact, so that two sizes never look alike."""
    units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("MB", 10**6), ("B", 1))
    return next(f"{size // scale} {unit}" for unit, scale in units if size % scale == 0)


def printable(text: str) -> str:
    """Users' texts must not move the cursor, or pass for another row."""
    return text if text and text.isprintable() else repr(text)


def format_table(rows: Sequence[Sequence[object]]) -> list[str]:
    """One line for each row, with the columns aligned."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
