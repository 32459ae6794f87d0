"""`towline members`: lists who has joined."""

import argparse
import json
import re
from pathlib import Path
from urllib.parse import unquote

import towline
from towline import _core
from towline._stores.directory import member_of
from towline._terminal import format_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Lists the members in a store. A TCP store's token is TOWLINE_TOKEN, or else this user's."
    )
    parser.add_argument("url", metavar="URL", help="tcp://host:port, file:///dir or redis://...")
    parser.add_argument("--scope", help="list only this scope (default: all)")
    parser.add_argument("--json", action="store_true", help="print JSON, with each topology")
    parser.add_argument(
        "--timeout", type=float, default=3.0, metavar="SECONDS", help="for the server (default: 3)"
    )


def run(args: argparse.Namespace) -> int:
    refuse_missing_folder(args.url)
    with towline.open_store(args.url, timeout=args.timeout) as store:
        rows = sorted(_core._members(store, args.scope))
    members = [{"scope": row[0], **vars(member_of(*row[1:]))} for row in rows]
    if args.json:
        print(json.dumps(members, indent=2, default=repr))
    elif not members:
        print("no members")
    else:
        table = [["SCOPE", "NAME", "HOST", "METADATA"]]
        for member in members:
            metadata = json.dumps(member["metadata"], default=repr, ensure_ascii=False)
            cells = member["scope"], member["name"], str(member["topology"].get("host")), metadata
            table.append(list(cells))
        print(*format_table(table), sep="\n")
    return 0


def refuse_missing_folder(url: str) -> None:
    """Opening would make a store there."""
    if match := re.fullmatch(r"file://(?:localhost)?(/.*)", url.strip(), re.IGNORECASE | re.DOTALL):
        folder = unquote(match[1], errors="surrogateescape")
        if not Path(folder, "format").exists():
            raise towline.NotFound(f"there is no store in {folder!r}. Check the path")
