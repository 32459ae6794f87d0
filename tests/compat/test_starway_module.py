"""Starway's names, and its choice of UCX and of paths."""

import ctypes.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import starway
from starway_kit import Pair, both_styles, in_loop

WHICH_UCX = """
import asyncio, starway
async def main():
    server, client = starway.Server(), starway.Client()
    await client.aconnect_address(server.listen_address())
    print(starway.check_sys_libs(), "site-packages/libucx" in open("/proc/self/maps").read())
    await client.aclose()
    await server.aclose()
asyncio.run(main())
"""
NO_SYSTEM = "import ctypes.util; ctypes.util.find_library = lambda name: None\n"
NO_WHEEL = "import sys; sys.modules['libucx'] = None\n"

needs_system_ucx = pytest.mark.skipif(not ctypes.util.find_library("ucp"), reason="needs a UCX")


def run(monkeypatch, choice, code):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.delenv("STARWAY_USE_SYSTEM_UCX", raising=False)
    if choice is not None:
        monkeypatch.setenv("STARWAY_USE_SYSTEM_UCX", choice)
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_server_and_client_are_made_without_a_loop():
    assert isinstance(starway.Server(), starway.Server)
    assert isinstance(starway.Client(), starway.Client)


def test_endpoint_is_in_the_bindings_and_cannot_be_built():
    from starway._bindings import ServerEndpoint

    assert ServerEndpoint is starway.ServerEndpoint
    with pytest.raises(TypeError):
        ServerEndpoint()


def test_benchmark_scenarios_are_listed():
    names = ["large-array", "small-messages", "pingpong-flag", "streaming-duplex"]
    assert starway.list_benchmark_scenarios() == names


@needs_system_ucx
@pytest.mark.parametrize(
    ("choice", "ucx"), [(None, "system"), ("true", "system"), ("True", "wheel")]
)
def test_environment_chooses_the_ucx(monkeypatch, choice, ucx):
    result = run(monkeypatch, choice, WHICH_UCX)
    assert f"{ucx} {ucx == 'wheel'}" in result.stdout.splitlines(), result.stderr


@needs_system_ucx
@pytest.mark.parametrize(
    ("choice", "hide", "ucx"),
    [
        ("false", NO_WHEEL, "system"),
        pytest.param("true", NO_SYSTEM, "wheel", marks=pytest.mark.ours),
    ],
    ids=["no wheel", "no system"],
)
def test_other_ucx_is_taken_with_a_warning(monkeypatch, choice, hide, ucx):
    result = run(monkeypatch, choice, hide + WHICH_UCX)
    assert f"{ucx} {ucx == 'wheel'}" in result.stdout.splitlines(), result.stderr
    assert "Warning" in result.stderr


@pytest.mark.ours  # NO_SYSTEM hides it only from the layer.
def test_layer_works_without_any_ucx(monkeypatch):
    result = run(monkeypatch, None, NO_SYSTEM + NO_WHEEL + WHICH_UCX)
    assert (result.stdout, result.stderr) == ("system False\n", "")


async def transports(parent=None, style="port"):
    async with Pair(style) as pair:
        return pair.ep.view_transports()


def test_ucx_variables_choose_the_transport_and_the_device(spawn):
    child = spawn(in_loop(transports), env={"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"})
    pairs = child.join()
    assert isinstance(pairs, list)
    assert ("lo", "tcp") in pairs
    assert {transport for _, transport in pairs} == {"tcp"}


@pytest.mark.ours
@both_styles
async def test_one_host_uses_shared_memory(style):
    assert await transports(style=style) == [("memory", "posix")]


@pytest.mark.ours
def test_ucx_net_devices_chooses_the_path_between_hosts(spawn, network):
    a, b = network.two_hosts()
    network.cable(a, "10.8.0.1/24", b, "10.8.0.2/24", device="eth1")
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth1"}

    def serve(parent):
        server = starway.Server()
        parent.tell(server.listen_address())
        parent.hear()
        return server.list_clients().pop().view_transports()

    async def call(parent, address):
        await starway.Client().aconnect_address(address)

    server = spawn(serve, host=a, env=env)
    spawn(in_loop(call), server.hear(), host=b, env=env).join()
    server.tell()
    assert server.join() == [("eth1", "tcp")]


@pytest.mark.parametrize("api", ["starway", pytest.param("towline", marks=pytest.mark.ours)])
def test_programs_in_the_manual_print_what_it_says(api):
    manual = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    section = manual.partition("\n## Starway\n")[2].partition("\n## ")[0]
    programs = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    (program,) = (program for program in programs if api in program)
    output = subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True
    ).stdout
    assert re.search(r"Both print `(.*)`", section)[1] in output.splitlines()
