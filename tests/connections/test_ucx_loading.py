"""Which UCX is loaded, and what happens when there are two."""

import ctypes
import os

import pytest

import towline
from harness import LARGE, outcome, pattern, same
from harness.system import loaded
from harness.ucx import system_library, wheel_library

needs_two = pytest.mark.skipif(not system_library(), reason="needs a system UCX beside the wheel's")


def talk_to_itself(parent, preload=None, **options):
    """Gives the error's text, if any, and the copies of UCX in the process."""
    if preload:
        ctypes.CDLL(preload)
    try:
        with towline.Node(transports="tcp", **{"ucx": "MAX_RNDV_RAILS=1", **options}) as node:
            send = node.connect(node.listen().address).wait().send(pattern(LARGE))
            assert same(node.recv().wait().data, pattern(LARGE))
            send.wait()
    except (towline.Error, ValueError) as error:
        return str(error), loaded("libucp")
    return None, loaded("libucp")


def choosing(library):
    return {"TOWLINE_UCX_LIBRARY": library}


def test_variable_chooses_the_library(spawn):
    error, libraries = spawn(talk_to_itself, env=choosing(wheel_library())).join()
    assert (error, libraries) == (None, {os.path.realpath(wheel_library())})


@needs_two
def test_system_library_is_preferred_to_the_wheel(spawn):
    error, [library] = spawn(talk_to_itself, env=choosing(None)).join()
    assert error is None
    assert library != os.path.realpath(wheel_library())


def test_missing_library_is_an_error_that_names_it(spawn, tmp_path):
    missing = str(tmp_path / "libucp.so.0")
    error, libraries = spawn(talk_to_itself, env=choosing(missing)).join()
    assert missing in error
    assert not libraries


def test_library_that_something_else_has_loaded_is_the_one_used(spawn):
    error, libraries = spawn(talk_to_itself, wheel_library(), env=choosing(None)).join()
    assert (error, libraries) == (None, {os.path.realpath(wheel_library())})


@needs_two
def test_choice_of_a_second_library_is_ignored_or_names_both(spawn):
    child = spawn(talk_to_itself, system_library(), env=choosing(wheel_library()))
    error, [library] = child.join()
    assert error is None or (wheel_library() in error and os.path.dirname(library)[4:] in error)


@needs_two
@pytest.mark.parametrize("newer", ["server", "client"])
def test_peers_with_different_versions_talk_or_are_told_why_not(remote, newer):
    def connect(side):
        op = side.node.connect(address, timeout=5)
        if outcome(op):
            return str(op.exception())
        op.result().send(pattern(LARGE)).wait()
        return None

    server, client = (
        remote(transports="tcp", env=choosing(wheel_library() if role == newer else None))
        for role in ("server", "client")
    )
    address = server.run(lambda side: side.node.listen().address)
    server.run(lambda side: setattr(side, "op", side.node.recv()))
    if error := client.run(connect):
        assert "UCX" in error
        assert "TOWLINE_UCX_LIBRARY" in error
    else:
        assert server.run(lambda side: same(side.op.wait().data, pattern(LARGE)))


@pytest.mark.each_ucx
def test_raw_settings_reach_ucx(spawn):
    error, _ = spawn(lambda parent: talk_to_itself(parent, ucx={"RNDV_THRESH": "8k"})).join()
    assert error is None
    error, _ = spawn(lambda parent: talk_to_itself(parent, ucx={"RNDV_THRESH": "soon"})).join()
    assert "RNDV_THRESH" in error
