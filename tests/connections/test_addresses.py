"""The options `port` and `advertise`, and the forms of a listener's address."""

import errno
import socket

import pytest

import towline
from harness import LARGE, listening, only, outcome, pattern, same


@pytest.fixture
def alone(network, spawn):
    """Runs a function on a host of its own, where every port is free."""
    return lambda function, **env: spawn(
        lambda parent: function(), host=network.two_hosts()[0], env=env
    ).join()


def ports():
    return {port for _, port in listening()}


@pytest.mark.parametrize("port", [7000, "7000", " 7000 - 7003\r\n", range(7000, 7004)])
@pytest.mark.parametrize("interfaces", [None, "eth0"])
def test_address_listens_on_the_port_that_is_given(alone, port, interfaces):
    def check():
        with towline.Node(port=port, interfaces=interfaces) as node:
            with towline.Node(transports="tcp") as caller:
                caller.connect(node.address).wait()
            return ports()

    assert alone(check) == {7000}


def test_nodes_take_the_free_ports_of_a_range_and_then_say_that_it_is_full(alone):
    def check():
        with socket.create_server(("", 7001)):
            nodes = [towline.Node() for _ in range(3)]
            assert nodes[0].address
            assert nodes[1].listen(":0").port == 7002
            assert ports() == {7000, 7001, 7002}
            assert nodes[2].listen().port not in range(7000, 7003)
            with pytest.raises(towline.ConnectError, match=r"7000-7002 are in use.*TOWLINE_PORT"):
                nodes[2].address  # noqa: B018
            nodes[0].close().wait()
            assert nodes[2].address

    alone(check, TOWLINE_PORT="7000-7002")


@pytest.mark.parametrize("first", ["listener", "address"])
def test_address_outlasts_the_listener_with_which_it_shares_a_port(alone, first):
    def check():
        with towline.Node(port=7000) as node, towline.Node(transports="tcp") as caller:
            assert first == "listener" or node.address
            listener = node.listen(":7000")
            caller.connect(node.address).wait(), caller.connect(listener.address).wait()
            assert [node.accept().wait().listener for _ in range(2)] == [None, listener]
            listener.close().wait()
            caller.connect(node.address).wait()
            assert outcome(caller.connect(listener.address)) is towline.ConnectError

    alone(check)


def test_loopback_listener_takes_no_caller_from_outside_through_a_shared_port(alone):
    def check():
        with towline.Node(port=7000) as node, towline.Node(transports="tcp") as caller:
            assert node.address
            node.listen("127.0.0.1:7000")
            caller.connect("127.0.0.1:7000").wait()
            assert outcome(caller.connect("10.7.0.1:7000")) is towline.ConnectError

    alone(check)


@pytest.mark.parametrize(
    ("options", "listen", "address"),
    [
        ({"advertise": "service"}, ":7000", "service:7000"),
        ({"advertise": " tcp://service:80/ "}, ":7000", "service:80"),
        ({"advertise": ("fd07::1", 80)}, ":0", "[fd07::1]:80"),
        ({"advertise": "service:80", "port": "7000-7009"}, ":7003", "service:83"),
        ({"advertise": "service:80", "port": 7000}, ":9000", "service:9000"),
        ({"advertise": "service", "port": 7000}, ":0", "service:7000"),
    ],
)
def test_listeners_go_by_what_the_node_advertises(alone, options, listen, address):
    def check():
        with towline.Node(**options) as node:
            assert node.listen().host == "127.0.0.1"
            listener = node.listen(listen)
            assert int(listener.local_address.rpartition(":")[2]) in ports()
            return listener.address

    assert alone(check) == address


def test_store_goes_by_what_the_environment_advertises(alone):
    def check():
        with towline.serve_store(":7000") as store:
            return store.url

    assert alone(check, TOWLINE_ADVERTISE="service:80") == "tcp://service:80"


def test_advertised_address_that_leads_nowhere_is_named_in_the_error(alone):
    def check():
        node = towline.Node(advertise="10.7.0.1:80", port=7000)
        with node, towline.Node() as local, towline.Node(transports="tcp") as caller:
            assert local.connect(node.address).wait().transports == [("shm", "memory")]
            with pytest.raises(towline.ConnectError, match=r"10\.7\.0\.1:80.*advertise"):
                caller.connect(node.address).wait()

    alone(check)


@pytest.mark.parametrize(
    "options",
    [
        *({"port": port} for port in (-1, 65536, "http", "7000-", "7001-7000", "0-9", "1,2")),
        *({"advertise": text} for text in (":80", "0.0.0.0", "a:b", "a b", "unix:/x")),
        {"advertise": "service:65535", "port": "7000-7001"},
    ],
    ids=str,
)
def test_bad_port_or_advertise_is_an_error_that_names_it(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        towline.Node(**options)


@pytest.mark.parametrize("form", ["tcp://{}", " TCP://{}/\n"])
def test_connect_takes_the_form_that_stores_print(node, new_node, form):
    assert new_node().connect(form.format(node.listen().address)).wait().alive


def test_unix_path_gives_shared_memory_between_hosts_that_share_only_a_folder(
    network, remote, tmp_path
):
    address = f"unix:{tmp_path}/é x"
    client = remote(host=network.host())
    client.start(lambda side: setattr(side, "peer", side.node.connect(address, retry=True).wait()))
    server = remote(host=network.host())
    assert server.run(lambda side: (side.node.listen(address).address, listening())) == (
        address,
        [],
    )
    client.hear()
    client.start(lambda side: (side.peer.send(pattern(LARGE)).wait(), side.peer.transports)[1])
    assert server.run(lambda side: same(side.node.recv().wait().data, pattern(LARGE)))
    assert client.hear() == [("shm", "memory")]


@only("shm")
def test_unix_path_is_taken_over_only_from_a_dead_listener(node, new_node, remote, tmp_path):
    path = tmp_path / "socket"
    address = f"unix:{path}"
    other = remote()
    other.run(lambda side: side.node.listen(address).address)
    with pytest.raises(towline.ConnectError, match="another path") as raised:
        node.listen(address)
    assert raised.value.errno == errno.EADDRINUSE
    other.kill()
    assert outcome(node.connect(address)) is towline.ConnectError
    with node.listen(address) as listener:
        assert outcome(new_node(token="wrong").connect(address)) is towline.AuthError
        new_node().connect(f"unix://{path}").wait()
        assert node.accept().wait().listener is listener
    assert not path.exists()
    path.write_text("mine")
    with pytest.raises(towline.ConnectError, match="another file"):
        node.listen(address)
    assert path.read_text() == "mine"


def test_unix_path_that_cannot_work_says_why(new_node, tmp_path):
    with pytest.raises(ValueError, match="107 bytes"):
        new_node().listen("unix:/" + "x" * 107)
    with pytest.raises(towline.ConnectError, match="No such file"):
        new_node().listen(f"unix:{tmp_path}/absent/socket")
    with pytest.raises(ValueError, match="add shm"):
        new_node(transports="tcp").listen(f"unix:{tmp_path}/socket")
    with pytest.raises(towline.ConnectError, match="add shm"):
        new_node(transports="tcp").connect(f"unix:{tmp_path}/socket").wait()
