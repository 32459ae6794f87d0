"""`towline serve`, `towline members`, and the programs in the manual."""

import json
import signal
import socket
import subprocess
import sys

from store_kit import TcpServer

import towline
from towline._cli import main


def test_members_lists_who_joined_the_store_that_serve_runs(new_node, capsys, monkeypatch):
    monkeypatch.setenv("TOWLINE_TOKEN", "sesame")
    command = [sys.executable, "-m", "towline", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert (main(["members", url]), capsys.readouterr().out) == (0, "no members\n")
            with towline.Node() as node:
                node.join(url, name="worker", metadata={"role": "größe"})
                node.join(url, name="two\nlines\x1b[2J", scope="other")
                assert main(["members", url]) == 0
                host = socket.gethostname()
                assert [row.split(None, 3) for row in capsys.readouterr().out.splitlines()] == [
                    ["SCOPE", "NAME", "HOST", "METADATA"],
                    ["default", "worker", host, '{"role": "größe"}'],
                    ["other", r"'two\nlines\x1b[2J'", host, "{}"],
                ]
                assert main(["members", url, "--json", "--scope", "default"]) == 0
                [member] = json.loads(capsys.readouterr().out)
                assert (member["name"], member["topology"]["host"]) == ("worker", host)
            monkeypatch.delenv("TOWLINE_TOKEN")
            assert main(["members", url]) == 1
            assert "token" in capsys.readouterr().err
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def test_commands_say_in_one_line_what_is_wrong(capsys):
    away = TcpServer()
    assert main(["members", away.url, "--timeout", "0.05"]) == 1
    away.close()
    assert main(["members", "nonsense"]) == 2
    with towline.serve_store() as store:
        assert main(["serve", store.url]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3
    assert "towline serve" in lines[0] and "tcp://host:port" in lines[1] and "use" in lines[2]


def test_members_makes_no_store_where_there_is_none(tmp_path, capsys):
    folder = tmp_path / "100% größe"
    for place in (folder, tmp_path):
        assert main(["members", place.as_uri()]) == 1
        assert f"no store in '{place}'" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
    towline.open_store(folder).close()
    assert main(["members", folder.as_uri()]) == 0
