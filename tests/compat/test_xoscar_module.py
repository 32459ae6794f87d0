"""xoscar's names, what importing it does, and the programs in its manual."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xoscar as xo
from xoscar import api, constants, core, errors
from xoscar_kit import module_environment

environment = module_environment()


def python(program, **environment):
    command = [sys.executable, "-c", program]
    ran = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stderr
    return ran.stdout.splitlines()


def test_names_are_also_in_their_modules():
    functions = """Actor StatelessActor create_actor actor_ref has_actor destroy_actor kill_actor
    create_actor_pool wait_actor_pool_recovered get_pool_config buffer_ref file_object_ref copy_to
    generator wait_for"""
    exceptions = "ActorNotExist ActorAlreadyExist ServerClosed SendMessageFailed Return"
    debugging = "DebugOptions get_debug_options set_debug_options"
    homes = {api: functions, core: "ActorRef no_lock", errors: exceptions, xo.debug: debugging}
    for module, names in homes.items():
        for name in names.split():
            assert getattr(xo, name) is getattr(module, name)
    assert errors.XoscarError.__bases__ == (Exception,)
    for name in [*exceptions.split(), "NoIdleSlot"]:
        assert issubclass(getattr(errors, name), errors.XoscarError)


def test_constants_follow_the_environment(tmp_path):
    assert Path(os.environ.get("XOSCAR_DIR") or Path.home(), ".xoscar") == constants.XOSCAR_TEMP_DIR
    program = """from xoscar.constants import *
print(XOSCAR_TEMP_DIR, XOSCAR_UNIX_SOCKET_DIR, XOSCAR_CONNECT_TIMEOUT)"""
    home = tmp_path / ".xoscar"
    assert python(program, XOSCAR_DIR=str(tmp_path)) == [f"{home} {home / 'socket'} 8"]


def test_import_starts_no_thread_and_no_ucx_so_a_fork_can_have_a_pool():
    program = """
import asyncio, os, xoscar, xoscar.collective
print(len(os.listdir("/proc/self/task")), "libucp" in open("/proc/self/maps").read(), flush=True)
async def main():
    async with await xoscar.create_actor_pool("127.0.0.1", 0) as pool:
        ref = await xoscar.create_actor(xoscar.Actor, address=pool.external_address)
        print(await ref.default_uid())
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
asyncio.run(main())
"""
    assert python(program) == ["1 False", "Actor"]


@pytest.mark.parametrize("library", ["xoscar", pytest.param("towline", marks=pytest.mark.ours)])
def test_programs_in_the_manual_print_what_it_says(library):
    manual = (Path(__file__).parents[2] / "docs/xoscar.md").read_text()
    (program,) = (p for p in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if library in p)
    assert re.search(r"Both print `(.*)`", manual)[1] in python(program)


def test_next_port_is_given_once():
    ports = {xo.utils.get_next_port() for _ in range(20)}
    assert len(ports) == 20 and min(ports) >= 10000


@pytest.mark.ours
def test_next_port_is_not_one_in_use(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.raises(SystemError):
        monkeypatch.setattr(xo.utils, "_PORTS", [holder.getsockname()[1]])
        xo.utils.get_next_port()


def test_lazy_module_is_imported_when_it_is_used(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    module, loads = xo.utils.lazy_import("imported_late"), []
    module.add_load_handler(lambda: loads.append(1))
    assert "imported_late" not in sys.modules
    assert (module.answer, module.answer, loads) == (42, 42, [1])
    assert xo.utils.lazy_import("not_anywhere.part") is None
    with pytest.raises(AttributeError, match="not_anywhere is required"):
        xo.utils.lazy_import("not_anywhere", placeholder=True).function()


def test_router_is_kept_and_types_map_to_gloos():
    from xoscar.backends.router import Router
    from xoscar.collective import common, xoscar_pygloo

    Router.set_instance(router := Router.get_instance_or_empty())
    assert Router.get_instance() is Router.get_instance_or_empty() is router
    assert len(common.TypeMappingGloo) == 9
    assert common.TypeMappingGloo[np.float16] == xoscar_pygloo.GlooDataType_t.glooFloat16
