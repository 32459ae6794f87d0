"""The layers let in nobody who lacks the token, and say what to do."""

import pytest
import starway
import starway_kit
import ucp
from ucp_kit import HOST, fresh_worker  # noqa: F401


@pytest.fixture
def leave_home(monkeypatch, tmp_path):
    """From the call on, this process stands for another host, which has its own token file."""
    monkeypatch.setenv("UCX_TLS", " tcp\r")
    return lambda: monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


async def test_starway_server_refuses_another_host(leave_home):
    server = starway.Server()
    port = starway_kit.listen(server)
    leave_home()
    with pytest.raises(Exception, match="rejected by remote peer") as refusal:
        await starway_kit.connect(port)
    assert "TOWLINE_TOKEN" in str(refusal.value.__cause__)
    assert not server.list_clients()
    await server.aclose()


async def test_ucp_client_refuses_a_listener_that_lacks_the_token(leave_home, new_node):
    address = new_node().listen().address
    leave_home()
    with pytest.raises(ucp.exceptions.UCXBaseException, match="TOWLINE_TOKEN"):
        await ucp.create_endpoint(HOST, int(address.split(":")[1]))
