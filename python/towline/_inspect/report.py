"""What `towline inspect` prints."""

from collections.abc import Iterator, Sequence

from towline._inspect.query import Json, Process
from towline._terminal import format_size, format_speed, format_table, printable

COMMAND_SHOWN = 100  # Characters.


def list_processes(processes: Sequence[Process]) -> list[str]:
    if not processes:
        return ["no process of this user has a node"]
    rows: list[Sequence[object]] = [["PID", "NODES", "PEERS", "PENDING", "RANK", "COMMAND"]]
    for process in processes:
        nodes = process.nodes
        totals = [
            sum(len(node[key]) + node[f"{key}_omitted"] for node in nodes)
            for key in ("peers", "pending")
        ]
        ranks = [g["rank"] for node in nodes for g in node["groups"] if g["size"]]
        rows.append(
            [
                process.pid,
                len(nodes) + process.silent_nodes,
                *(["?", "?"] if process.silent_nodes else totals),
                ranks[0] if ranks else "-",
                process.command[:COMMAND_SHOWN],
            ]
        )
    return [*format_table(rows), *(line for each in processes for line in _silence(each))]


def show_process(process: Process) -> Iterator[str]:
    yield f"process {process.pid}: {printable(process.command[:COMMAND_SHOWN])}"
    yield from _silence(process)
    for node in process.nodes:
        yield ""
        yield from _show_node(node)


def _silence(process: Process) -> Iterator[str]:
    if process.silent_nodes and process.stopped:
        yield f"process {process.pid} is stopped. Leave its debugger, or `kill -CONT {process.pid}`"
    elif process.silent_nodes:
        yield (
            f"process {process.pid} does not answer for {process.silent_nodes} of its nodes: it is "
            "frozen, or out of descriptors. If it is only slow, raise --timeout"
        )


def _show_node(node: Json) -> Iterator[str]:
    listeners = ", ".join(map(printable, node["listeners"]))
    yield node["name"] + (f", listening on {listeners}" if listeners else "")
    rates = [f"{name} {format_speed(rate)}" for name, rate in node["rates"].items() if rate]
    yield f"  {', '.join(rates) or 'no bytes are moving'}"
    tables = {
        "groups": (["GROUP", "RANK", "COLLECTIVES", "STATE"], _group_row),
        "peers": (["PEER", "LINK", "STATE", "MESSAGES OUT", "MESSAGES IN", "UNREAD"], _peer_row),
        "regions": (["REGION", "SIZE", "ACCESS"], _region_row),
        "pending": (["PENDING", "TAG", "SIZE", "AGE", "WAITS FOR"], _op_row),
    }
    for key, (heading, row_of) in tables.items():
        if node[key]:
            yield ""
            yield from (f"  {line}" for line in format_table([heading, *map(row_of, node[key])]))
        if omitted := node[f"{key}_omitted"]:
            yield f"  and {omitted} more"


def _group_row(group: Json) -> list[object]:
    if not group["size"]:
        state = f"waits for {group['waits_for']}" if group["waits_for"] else "forming"
        return [group["name"], "-", "-", state]
    state = "broken" if group["broken"] else "open"
    state += f", ranks gone: {group['ranks_gone']}" if group["ranks_gone"] else ""
    return [group["name"], f"{group['rank']} of {group['size']}", group["collectives"], state]


def _peer_row(peer: Json) -> list[object]:
    link = f"{peer['link']}/{peer['device']}" + (", encrypted" if peer["encrypted"] else "")
    rates = [peer["rates"][key] for key in ("bytes_sent", "bytes_received")]
    speeds = [format_speed(rate) if rate else "-" for rate in rates]
    return [peer["name"], link, peer["state"], *speeds, peer["counters"]["unexpected_messages"]]


def _region_row(region: Json) -> list[object]:
    access = "read, write" if region["writable"] else "read"
    return [region["name"], _size(region["size"]), access]


def _op_row(op: Json) -> list[object]:
    tag = "-" if op["tag"] is None else op["tag"]
    age = f"{op['age_ms'] / 1000:.1f} s"
    return [op["kind"], tag, _size(op["size"]), age, op["waits_for"] or "-"]


def _size(size: int) -> str:
    return format_size(size) if size else "-"
