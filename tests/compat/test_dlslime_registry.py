"""How agents find each other, and the registry that the layer starts."""

# ruff: noqa: F811

import inspect
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import dlslime
import pytest
from dlslime import _registry
from dlslime_kit import memory, new_agent, register, through_json, url  # noqa: F401
from ports import free_port

import towline
from harness import eventually, within

MANUAL = Path(__file__).resolve().parents[2] / "docs/dlslime.md"
PATIENCE = 60  # Seconds. Starting a registry starts an interpreter.


def daemons(port):
    """The processes that the layer has started to serve that port."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if re.search(rb"dlslime\._registry_daemon\0[^\0]*:%d\0" % port, path.read_bytes()):
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


def sole_daemon(port):
    """One that has lost the race for the port, or has found itself idle, may still be leaving."""
    return eventually(lambda: len(found := daemons(port)) == 1 and found[0], PATIENCE)


def test_agents_have_dlslimes_arguments_and_defaults():
    expected = {"ctrl_url": "http://127.0.0.1:4479", "alias": None, "device": None}
    for maker in dlslime.start_peer_agent, dlslime.PeerAgent:
        defaults = [
            (each.name, each.default) for each in inspect.signature(maker).parameters.values()
        ]
        assert defaults == [*expected.items(), ("scope", None), ("nanoctrl_url", None)]


def test_agents_see_their_own_scope_at_once_and_no_other(new_agent):
    z, a, other = new_agent("z:0"), new_agent("a", scope=""), new_agent("a", scope="other")
    assert z.list_agents() == a.list_agents() == ["a", "z:0"]
    assert other.list_agents() == ["a"]
    assert other.get_resource("z:0") is None


def test_aliases_count_in_hexadecimal_and_pass_over_those_in_use(new_agent):
    new_agent("agent-2")
    aliases = [new_agent().alias for _ in range(9)]
    assert aliases == [f"agent-{digit}" for digit in "13456789a"]
    assert new_agent(scope="other").alias == "agent-1"


def test_alias_is_in_use_until_its_agent_shuts_down(url):
    with dlslime.PeerAgent(url, "a"), pytest.raises(RuntimeError, match="registration conflict"):
        dlslime.PeerAgent(url, alias="a")
    with dlslime.start_peer_agent(nanoctrl_url=url, alias="a") as again:
        assert again.list_agents() == ["a"]


def test_resource_record_is_the_same_for_an_agent_and_its_peers(new_agent):
    a, b = new_agent("a"), new_agent("b", device="lo")
    record = b.get_resource()
    assert record == b.get_resource("b") == a.get_resource("b") == through_json(record)
    assert {**record, "topology_epoch": 0} == {**dlslime.discover_topology(), "topology_epoch": 0}
    assert a.get_resource("nobody") is None


@pytest.mark.parametrize("form", ["http://{}/", " {} ", "HTTP://{}/v1", "tcp://{}"])
def test_only_the_host_and_port_of_the_url_count(url, new_agent, form):
    new_agent("a")
    with dlslime.PeerAgent(form.format(url.removeprefix("http://")), "b") as b:
        assert b.list_agents() == ["a", "b"]


def test_unreachable_registry_is_tried_for_a_while(monkeypatch):
    assert _registry.REGISTRY_TIMEOUT == 15
    monkeypatch.setattr(_registry, "REGISTRY_TIMEOUT", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with within(14, at_least=0.3), pytest.raises(RuntimeError, match="no store answers"):
            dlslime.start_peer_agent(f"http://127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(ValueError, match="ctrl_url"):
        dlslime.start_peer_agent("http://")


def member(parent, url, alias):
    _registry.REGISTRY_TIMEOUT = PATIENCE
    agent = dlslime.start_peer_agent(url, alias)
    register(agent, "name", alias.encode())
    parent.tell(eventually(lambda: alias in agent.list_agents(), PATIENCE))
    parent.hear()
    agent.shutdown()


def test_registry_outlives_the_agent_that_started_it_and_leaves_after_the_last(spawn):
    url = f"http://127.0.0.1:{(port := free_port())}"
    starters = [spawn(member, url, alias) for alias in ("one", "two")]
    assert [starter.hear() for starter in starters] == [True, True]
    with dlslime.PeerAgent(url, "last") as last:
        daemon = sole_daemon(port)
        starters[0].tell(), starters[0].join(), starters[1].kill()
        eventually(lambda: last.list_agents() == ["last"], PATIENCE)
        assert daemons(port) == [daemon]
    eventually(lambda: not daemons(port), PATIENCE)


def test_registry_that_is_killed_is_replaced_and_lists_its_agents_again(monkeypatch):
    monkeypatch.setattr(_registry, "REGISTRY_TIMEOUT", PATIENCE)
    url = f"http://127.0.0.1:{(port := free_port())}"
    with dlslime.PeerAgent(url, "a") as a:
        eventually(lambda: a.list_agents() == ["a"], PATIENCE)
        os.kill(daemon := sole_daemon(port), signal.SIGKILL)
        eventually(lambda: daemon not in daemons(port), PATIENCE)
        eventually(lambda: a.list_agents() == ["a"], PATIENCE)


@pytest.mark.parametrize("when", ["during", "after"])
def test_agent_starts_although_its_registry_leaves_as_it_joins(monkeypatch, when):
    def join(agent, alias):
        directory = real_join(agent, alias)
        stores.pop().close()
        stores.append(towline.serve_store(address))
        return directory

    def new_alias(store, scope):
        monkeypatch.undo()
        raise towline.PeerLost("the registry has left")

    address, real_join = f"127.0.0.1:{free_port()}", dlslime.PeerAgent._join
    stores = [towline.serve_store(address)]
    monkeypatch.setattr(_registry, "_start_if_missing", lambda *_: None)
    if when == "during":
        monkeypatch.setattr(_registry, "new_alias", new_alias)
    else:
        monkeypatch.setattr(dlslime.PeerAgent, "_join", join)
    with dlslime.PeerAgent(address) as agent:
        eventually(lambda: agent.list_agents() == ["agent-1"], PATIENCE)
    stores.pop().close()


def reader(parent, url):
    _registry.REGISTRY_TIMEOUT = PATIENCE
    with dlslime.start_peer_agent(url) as agent:
        local, _ = register(agent, "name", 5)
        agent.connect_to("owner").wait()
        eventually(lambda: agent.list_mem_keys("owner"), PATIENCE)
        agent.read("owner", [("name", 0, 0, 5)]).wait()
        return bytes(local)


def test_agent_on_another_host_waits_for_the_registrys_host_to_start_it(network, spawn):
    here, there = network.two_hosts()
    url = "http://10.7.0.1:3000"
    devices = {"UCX_NET_DEVICES": None}
    far = spawn(reader, url, host=there, env=devices)
    spawn(member, url, "owner", host=here, env=devices).hear()
    assert far.join() == b"owner"


def test_programs_of_the_manual_print_the_same_and_exit_without_a_shutdown(url):
    programs = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert len(programs) == 2
    for program in programs:
        code = program.replace("http://127.0.0.1:3000", url).replace(".shutdown()", "")
        command = [sys.executable, "-W", "error", "-c", code]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.stdout, done.stderr, done.returncode) == ("[4 5 6 7 0 1 2 3]\n", "", 0)
    with dlslime.PeerAgent(url, "later") as later:
        assert later.list_agents() == ["later"]


def test_services_are_listed_by_scope_type_and_kind_until_they_stop(adopt):
    with towline.serve_store() as store:
        url = store.url.removeprefix("tcp://")
        first, second, reader = (dlslime.NanoCtrlClient(url, "job") for _ in range(3))
        reader.check_connection()
        assert first.register("p0", "prefill", endpoint={"port": 7}, metadata={"tp": 2})
        assert second.register("d0", "decode", entity_type="engine")
        assert (first.heartbeat(), reader.heartbeat()) == ("ok", "error")
        info = reader.get_entity_info("p0")
        assert (info["endpoint"], info["metadata"]) == ({"port": 7}, {"tp": 2})
        assert (
            reader.list_entities()
            == first.list_entities(entity_type=None, kind="prefill")
            == [info]
        )
        assert len(reader.list_entities(entity_type=None)) == 2
        assert dlslime.NanoCtrlClient(url).list_entities() == []
        with dlslime.PeerAgent(url, "agent", scope="job") as agent:
            [listed] = reader.query_peers()
            assert (listed["name"], listed["resource"]) == ("agent", agent.get_resource())
        first.stop(), second.stop()
        assert (first.registered, reader.get_entity_info("p0")) == (False, None)


def test_record_is_listed_among_the_agents_until_it_is_cleaned_up(url, new_agent):
    agent, client = new_agent("a", scope="j/1"), dlslime.NanoCtrlClient(url, "j/1")
    resource = {"nics": []}
    answer = client.register_peer(alias=None, address="10.0.0.9", resource=resource, device="d")
    assert (answer["status"], answer["name"]) == ("ok", "agent-1")
    assert (agent.list_agents(), agent.get_resource("agent-1")) == (["a", "agent-1"], resource)
    assert dlslime.NanoCtrlClient(url, "j").query_peers() == []
    live, record = client.query_peers()
    assert (record.keys(), record["address"], record["device"]) == (live.keys(), "10.0.0.9", "d")
    assert [client.heartbeat_peer(name)["status"] for name in ("a", "agent-1")] == ["ok", "ok"]
    assert client.cleanup_peer("agent-1")["status"] == "ok"
    assert (client.heartbeat_peer("agent-1"), agent.list_agents()) == (
        {"status": "not_found"},
        ["a"],
    )


def test_record_expires_as_its_last_heartbeat_says(url, monkeypatch):
    client = dlslime.NanoCtrlClient(url)
    monkeypatch.setattr("dlslime.ctrl.RECORD_SECONDS", 3600)
    client.register_peer(alias="r", address="10.0.0.9")
    monkeypatch.setattr("dlslime.ctrl.RECORD_SECONDS", 0.1)
    assert client.heartbeat_peer("r") == {"status": "ok"}
    eventually(lambda: not client.query_peers(), PATIENCE)


def test_client_makes_an_agents_links_and_ends_them(link, url, new_agent):
    a, b, client = new_agent("a"), new_agent("b"), dlslime.NanoCtrlClient(url)
    (local, _), _ = register(b, "w", 2), register(a, "w", b"ok")
    assert client.set_desired_topology("a", target_peers=["a", "b", "c"]) == {"status": "ok"}
    c = new_agent("c")
    links = [eventually(lambda x=x: x.query_connection("a"), PATIENCE).wait() for x in (b, c)]
    assert a.connect_to("b", qp_num=4).wait() is a.query_connection("b")
    b.read("a", [("w", 0, 0, 2)]).wait()
    assert bytes(local) == b"ok"
    client.cleanup_peer("a")
    eventually(lambda: {each.state for each in links} == {"failed"}, PATIENCE)
    assert b.list_agents() == ["a", "b", "c"]


def test_topology_for_an_absent_agent_or_of_no_list_is_refused(url, monkeypatch):
    monkeypatch.setattr(_registry, "REGISTRY_TIMEOUT", 0.3)
    with pytest.raises(RuntimeError):
        dlslime.NanoCtrlClient(url).set_desired_topology("absent", target_peers=["b"])
    with pytest.raises(TypeError, match="list of aliases"):
        dlslime.NanoCtrlClient(url).set_desired_topology("a", target_peers="b")


@pytest.mark.parametrize("alias", ["x" * 256, "\xe9" * 128, "a\0b"], ids=["long", "wide", "null"])
def test_topology_with_an_impossible_alias_is_refused(url, alias):
    with pytest.raises(ValueError, match="an alias has at most 255 bytes"):
        dlslime.NanoCtrlClient(url).set_desired_topology("a", target_peers=iter(["b", alias]))


def test_cleanup_unlists_a_dead_agent(url, spawn):
    child, client = spawn(member, url, "dead"), dlslime.NanoCtrlClient(url)
    child.hear()
    child.kill()
    client.cleanup_peer("dead")
    assert client.query_peers() == []


def test_cmake_folder_is_that_of_an_installed_dlslime(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="pip install dlslime"):
        dlslime.get_cmake_dir()
    (tmp_path / "dlslime-0.1.23.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert dlslime.get_cmake_dir() == str(tmp_path / "dlslime/share/cmake/dlslime")
