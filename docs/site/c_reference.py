"""A page for each public header, with an entry for each of its declarations.

It relies on the layout that clang-format gives. A comment describes the declarations that follow
it, up to the next blank line or comment.
"""

import re
import textwrap
from collections.abc import Iterator

from pages import HEADERS
from prose import code_block, heading, index, prose

COMMENT = r"/\*(?:(?!\*/).)*\*/"
DECLARATION = (
    r"\#define (?:\\\n|/(?!\*)|[^\n/])+"
    r"|(?:typedef )?(?:struct|enum|union) [\w ]*\{.*?^\}[^;]*;"
    r"|static inline .*?^\}"
    r"|(?:typedef|TOW_API) [^;]*;"
)
ITEM = re.compile(rf"^(?:({COMMENT})\n)?({DECLARATION}) *({COMMENT})?\n", re.MULTILINE | re.DOTALL)
ENUMERATOR = re.compile(
    rf"^ +(?:({COMMENT})\n +)?(TOW_[^,\n]*), *({COMMENT})?", re.MULTILINE | re.DOTALL
)


def comment_text(*comments: str | None) -> str:
    bodies = (re.sub(r"^ *\* ?", "", text[3:-2], flags=re.M).strip() for text in comments if text)
    return prose("\n\n".join(bodies))


def directive(kind: str, signatures: list[str], *body: str) -> str:
    head = f".. c:{kind}:: "
    lines = f"\n{' ' * len(head)}".join(" ".join(text.split()) for text in signatures)
    content = textwrap.indent("\n\n".join(filter(None, body)), "   ")
    return f"{head}{lines}\n\n{content}\n\n"


def enumerators(enum: str, header: str) -> Iterator[str]:
    for before, signature, after in ENUMERATOR.findall(enum):
        yield directive("enumerator", [signature], comment_text(before, after))
    for table in re.findall(r"^ +(TOW_\w+_TABLE)\(", enum, re.MULTILINE):
        rows = re.search(rf"#define {table}\(X\)(?:\\\n|.)+", header)[0]
        for name, rest in re.findall(r"X\((TOW_\w+)(.*)\)", rows):
            meaning = ": ".join(re.findall(r'"([^"]*)"', rest))
            yield directive("enumerator", [name], prose(meaning))


def entry(declarations: list[str], text: str, header: str) -> str:
    """Only functions and macros come several at a time."""
    first = declarations[0]
    if first.startswith(("TOW_API", "static")):
        signatures = [re.sub(r"^TOW_API |;$|\n\{.*", "", one, flags=re.S) for one in declarations]
        return directive("function", signatures, text)
    if first.startswith("#define"):
        names = [re.match(r"#define (\w+)", one)[1] for one in declarations]
        source = re.sub(r" +\\\n", " \\\\\n", "\n".join(declarations))
        return directive("macro", names, text, code_block("c", source))
    if first.startswith("enum {"):
        return f"{text}\n\n{''.join(enumerators(first, header))}"
    if "{" not in first:
        signature = re.sub(r"^typedef (struct \w+ (?=\w+;))?|;$", "", first)
        return directive("type", [signature], text)
    kind, name = re.search(r"(struct|enum|union) (\w+)", first).groups()
    body = "".join(enumerators(first, header)) if kind == "enum" else code_block("c", first)
    return directive(kind, [name], text, body)


def header_page(name: str, header: str) -> str:
    # Neither the include guard nor the definition of TOW_API is for programs to use.
    header = re.sub(r"^#define (TOWLINE_\w+_H|TOW_API)\b.*\n", "", header, flags=re.MULTILINE)
    groups: list[tuple[list[str], str]] = []
    shares_from = None
    for item in ITEM.finditer(header):
        before, declaration, after = item.groups()
        if item.start() == shares_from and not before and declaration[0] == groups[-1][0][0][0]:
            groups[-1][0].append(declaration)
        else:
            groups.append(([declaration], comment_text(before, after)))
        shares = declaration.startswith(("TOW_API", "#define")) and not after
        shares_from = item.end() if shares else None
    introduction = comment_text(re.match(COMMENT, header, re.DOTALL)[0])
    entries = "".join(entry(declarations, text, header) for declarations, text in groups)
    return f"{heading(name)}{introduction}\n\n{entries}"


def pages() -> dict[str, str]:
    headers = sorted(HEADERS.glob("*.h"), key=lambda path: (path.stem != "towline", path))
    introduction = (
        "Include ``<towline/towline.h>``, which includes the others and states the rules that "
        "hold for all. :doc:`/docs/c` says how to build and link."
    )
    found = {
        f"reference/c/{path.stem}.rst": header_page(path.name, path.read_text()) for path in headers
    }
    names = [f"c/{path.stem}" for path in headers]
    return found | {"reference/c.rst": index("C API", introduction, names)}
