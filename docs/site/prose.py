"""Turns the plain text of docstrings and header comments into reStructuredText."""

import re
import textwrap

# What is set as code: a span in backticks, a function with its parentheses, or a C constant.
CODE = re.compile(r"`([^`]+)`|\b([A-Za-z][\w.]*\(\)|TOW_[A-Z0-9_]+)")
# The start of an entry in a list, such as "timeout: seconds ..." or "Threads    Any function ...".
TERM = re.compile(r"^([a-z_]+(?=: )|\w+(?=  )):? +", re.MULTILINE)


def code(text: str) -> str:
    """A name becomes a link, if the reference has it."""
    if re.fullmatch(r"tow_\w+\(\)", text):
        return f":c:func:`{text}`"
    if re.fullmatch(r"TOW_\w+", text):
        return f":c:macro:`{text}`"
    if re.fullmatch(r"[\w.]+\(\)", text):
        return f":py:obj:`{text} <{text[:-2]}>`"
    return f"``{text}``"


def sentences(text: str) -> str:
    pieces = CODE.split(" ".join(text.split()))
    plain = [re.sub(r"([\\*_|`:@])", r"\\\1", piece) for piece in pieces[::3]]
    names = [code(a or b) for a, b in zip(pieces[1::3], pieces[2::3], strict=True)]
    # An escaped space is not shown, and lets markup touch the text around it.
    return plain[0] + "".join(
        rf"\ {name}\ {rest}" for name, rest in zip(names, plain[1:], strict=True)
    ).rstrip("\\ ")


def paragraph(text: str) -> str:
    if not TERM.match(text):
        return sentences(text)
    pieces = TERM.split(text)[1:]
    entries = zip(pieces[::2], pieces[1::2], strict=True)
    return "\n".join(f"* **{term}**: {sentences(rest)}" for term, rest in entries)


def prose(text: str) -> str:
    return "\n\n".join(map(paragraph, text.split("\n\n")))


def code_block(language: str, source: str) -> str:
    return f".. code-block:: {language}\n\n{textwrap.indent(textwrap.dedent(source), '   ')}"


def heading(text: str) -> str:
    return f"{text}\n{'=' * len(text)}\n\n"


def index(title: str, introduction: str, names: list[str]) -> str:
    entries = "".join(f"   {name}\n" for name in names)
    return f"{heading(title)}{introduction}\n\n.. toctree::\n   :maxdepth: 1\n\n{entries}"
