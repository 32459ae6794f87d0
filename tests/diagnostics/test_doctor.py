"""`towline doctor` on machines where something is in the way."""

import contextlib
import ctypes
import io
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import towline
from harness import descriptors, eventually, require, within
from harness.checks import short_timeout
from harness.confinement import NOBODY, drop_root, forbid_cross_process_copies, yama_stand_in
from harness.system import loaded
from harness.ucx import stand_in_ports, system_library, wheel_library
from towline import _cli

pytestmark = pytest.mark.usefixtures("patient")  # It is also the deadline of each check.

COMMAND = [sys.executable, "-m", "towline", "doctor"]
SHM_ALONE = {"TOWLINE_TRANSPORTS": "shm"}


def examine(parent, before):
    # Imported while its files can still be read.
    import towline._doctor  # noqa: F401

    parser = _cli.make_parser()
    _cli.make_parser = lambda: parser
    if before:
        before()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = _cli.main(["doctor", "--json"])
    assert not loaded("libucp") or before, "UCX is for the doctor's children"
    return status, json.loads(output.getvalue())


@pytest.fixture
def doctor(spawn):
    """Runs it in a child, after `before()`, and gives the findings by topic."""

    def doctor(before=None, *, works=True, **options):
        status, report = spawn(examine, before, **options).join()
        findings = {finding["topic"]: finding for finding in report["findings"]}
        assert (status, report["works"]) == (0 if works else 1, works), findings
        assert works == all(finding["verdict"] != "failed" for finding in findings.values())
        for finding in findings.values():
            assert bool(finding["cure"]) == (finding["verdict"] != "ok")
        return findings

    return doctor


def check(finding, verdict, text="", cure=""):
    assert finding["verdict"] == verdict, finding
    assert text in finding["text"]
    assert cure in (finding["cure"] or "")


def test_openssl_is_reported_and_needed_only_to_encrypt(doctor):
    findings = doctor(env={"TOWLINE_ENCRYPT": "1"})
    check(findings["openssl"], "ok", "OpenSSL 3")
    check(findings["test-tcp"], "ok")
    missing = {"TOWLINE_OPENSSL_LIBRARY": "/nonexistent/libssl.so.3", "TOWLINE_TRANSPORTS": "tcp"}
    check(doctor(env=missing)["openssl"], "note", "Install OpenSSL 3")
    findings = doctor(env={**missing, "TOWLINE_ENCRYPT": "1"}, works=False)
    check(findings["openssl"], "failed", "Install OpenSSL 3", "unset TOWLINE_ENCRYPT")


def compile_library(path, source):
    require("cc", "--version")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def limit(which, soft, hard=None):
    return lambda: resource.setrlimit(which, (soft, hard or resource.getrlimit(which)[1]))


def test_healthy_machine_passes_over_both_links(doctor):
    findings = doctor()
    check(findings["single-copy"], "ok", "allowed")
    check(findings["test-shm"], "ok", "shm/memory")
    check(findings["test-tcp"], "ok", "tcp/lo")
    check(findings["devices"], "note", "tcp/lo: none leads to another host", "TOWLINE_INTERFACES")


def test_text_gives_each_finding_and_its_cure(monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("TOWLINE_TRANSPORTS", "shm,rdma")
    done = subprocess.run(COMMAND, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(
        r"^failed +rdma-ports +.*no RDMA port.*\n +Cure: .+", done.stdout, re.MULTILINE
    )
    assert re.search(r"^ok +test-shm ", done.stdout, re.MULTILINE)
    assert done.stdout.endswith(f"towline {towline.__version__} has failed: rdma-ports.\n")


def test_json_is_not_mixed_with_the_log_of_ucx(monkeypatch):
    monkeypatch.setenv("UCX_LOG_LEVEL", "debug")
    done = subprocess.run([*COMMAND, "--json"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["version"] == towline.__version__
    assert "DEBUG" in done.stderr


def test_variables_are_listed_without_the_token(doctor):
    findings = doctor(env={"TOWLINE_TOKEN": "swordfish", "UCX_RNDV_THRESH": "8k"})
    check(findings["settings"], "ok", "UCX_RNDV_THRESH=8k")
    assert "TOWLINE_TOKEN" in findings["settings"]["text"]
    assert "swordfish" not in str(findings)


def test_token_is_reported_and_its_file_is_neither_made_nor_shown(doctor, tmp_path):
    env, file = {**SHM_ALONE, "XDG_CONFIG_HOME": str(tmp_path)}, tmp_path / "towline/token"
    check(doctor(env=env)["token"], "ok", f"{file}, which is made")
    file.parent.mkdir()
    file.write_text("swordfish")
    file.chmod(0o644)
    findings = doctor(env=env)
    check(findings["token"], "warning", "open to other users", "TOWLINE_TOKEN")
    assert "swordfish" not in str(findings)
    check(doctor(env={**env, "TOWLINE_ALLOW_ANYONE": "1"})["token"], "warning", "whoever reaches")


def test_wrong_setting_is_a_finding(doctor):
    findings = doctor(env={"TOWLINE_TRANSPORTS": "pigeon"}, works=False)
    check(findings["settings"], "failed", "pigeon")


def test_only_allowed_transports_are_tried(doctor):
    findings = doctor(env={**SHM_ALONE, "TOWLINE_UCX_LIBRARY": "/nowhere/libucp.so.0"})
    assert "test-shm" in findings
    assert not {"test-tcp", "ucx"} & set(findings)
    findings = doctor(env={"TOWLINE_TRANSPORTS": "tcp"})
    assert {"test-shm", "single-copy", "test-tcp"} & set(findings) == {"test-tcp"}


def test_version_and_path_are_those_of_the_chosen_ucx(doctor, spawn):
    def ask(parent):
        version = ctypes.CDLL(wheel_library()).ucp_get_version_string
        version.restype = ctypes.c_char_p
        return version().decode()

    findings = doctor(env={"TOWLINE_UCX_LIBRARY": wheel_library()})
    path = os.path.realpath(wheel_library())
    assert findings["ucx"]["text"] == f"UCX {spawn(ask).join()} from {path}"
    check(findings["devices"], "note", "tcp/lo")


def test_ucx_of_another_library_is_shared(doctor):
    findings = doctor(lambda: ctypes.CDLL(wheel_library()), env={"TOWLINE_UCX_LIBRARY": None})
    path = os.path.realpath(wheel_library())
    check(findings["ucx"], "ok", f"{path}, which another library had loaded")


@pytest.mark.skipif(not system_library(), reason="needs a system UCX beside the wheel's")
def test_choice_against_the_ucx_of_another_library_names_both(doctor):
    env = {"TOWLINE_UCX_LIBRARY": wheel_library()}
    findings = doctor(lambda: ctypes.CDLL(system_library()), env=env)
    check(findings["ucx"], "warning", wheel_library())
    assert "/libucs.so" in findings["ucx"]["text"]


def test_renamed_ucx_of_another_library_is_named_beside_ours(doctor, tmp_path):
    bundled = compile_library(tmp_path / "libucs-1a2b3c4d.so.0", "int bundled;")
    findings = doctor(lambda: ctypes.CDLL(bundled))
    check(findings["ucx"], "warning", bundled, "TOWLINE_UCX_LIBRARY")
    assert "/libucp.so" in findings["ucx"]["text"]


AT_LOAD = (
    "#include <signal.h>\n#include <unistd.h>\n__attribute__((constructor)) void f(void) {%s;}"
)
BROKEN = {
    "missing": (None, "No such file"),
    "not a library": (b"text\n" * 100, "ELF"),
    "another library": ("int other;", "lacks"),
    "crashes": (AT_LOAD % "raise(SIGSEGV)", "Segmentation fault"),
    "exits": (AT_LOAD % "_exit(0)", "exited"),
    "hangs": (AT_LOAD % "pause()", "hung"),
}


@pytest.mark.parametrize("how", BROKEN)
def test_broken_ucx_is_a_warning_and_the_rest_is_examined(doctor, tmp_path, how):
    content, said = BROKEN[how]
    library = tmp_path / "libucp.so.0"
    if isinstance(content, bytes):
        library.write_bytes(content)
    elif content:
        compile_library(library, content)
    env = {"TOWLINE_UCX_LIBRARY": str(library)}
    if how == "hangs":
        env["TOWLINE_PEER_TIMEOUT"] = str(short_timeout())
    findings = doctor(env=env)
    check(findings["ucx"], "warning", said, "TOWLINE_TRANSPORTS=shm,tcp")
    assert str(library) in findings["ucx"]["text"]
    check(findings["test-tcp"], "ok")


def test_no_child_outlives_a_killed_doctor(tmp_path, monkeypatch):
    library = compile_library(tmp_path / "libucp.so.0", BROKEN["hangs"][0])
    monkeypatch.setenv("TOWLINE_UCX_LIBRARY", library)
    with subprocess.Popen(COMMAND, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        eventually(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text, 60)
        process.kill()
        with within(20):
            assert process.stderr.read() == b""  # The child has this pipe too.


def test_devices_are_listed_and_only_loopback_is_used(doctor, network):
    host, _ = network.two_hosts()
    findings = doctor(host=host)
    check(findings["devices"], "ok")
    assert sorted(findings["devices"]["text"].split(", ")) == ["tcp/eth0", "tcp/lo"]
    findings = doctor(host=host, env={"TOWLINE_INTERFACES": "lo"})
    check(findings["devices"], "note", "tcp/lo: none")
    check(findings["test-tcp"], "ok", "tcp/lo")


def test_loopback_that_is_down_fails_tcp_alone(doctor, network):
    host, _ = network.two_hosts()
    host.run("ip link set lo down")
    findings = doctor(host=host, env={"TOWLINE_PEER_TIMEOUT": str(short_timeout())}, works=False)
    check(findings["test-tcp"], "failed", cure="ip link set lo up")
    check(findings["test-shm"], "ok")


@pytest.fixture
def doctor_with_ports(doctor, tmp_path):
    """The doctor, on a host whose card mlx5_0 has a port in each of the `states`."""

    def doctor_with_ports(states, before=None, *, works=True, **env):
        options = stand_in_ports(tmp_path, states)
        options["env"] |= env
        return doctor(before, works=works, **options)

    return doctor_with_ports


def test_ucx_without_verbs_and_a_low_memlock_limit_are_explained(doctor_with_ports):
    low = limit(resource.RLIMIT_MEMLOCK, 64 << 10)
    env = {"TOWLINE_UCX_LIBRARY": wheel_library()}
    findings = doctor_with_ports(["4: ACTIVE", "1: DOWN"], low, **env)
    check(findings["rdma"], "warning", "mlx5_0:1, but this UCX was built without verbs", "libucx0")
    check(findings["rdma-ports"], "note", "mlx5_0:2 is DOWN, so RDMA has mlx5_0:1", "cable")
    check(findings["locked-memory"], "warning", "64 KiB", "ulimit -l unlimited")


def test_memlock_limit_that_rules_rdma_out_is_explained(doctor_with_ports):
    def confine():
        limit(resource.RLIMIT_MEMLOCK, 64 << 10)()
        drop_root()

    if not system_library():
        pytest.skip("needs a UCX with verbs")
    findings = doctor_with_ports(["4: ACTIVE"], confine)
    check(findings["rdma"], "warning", "`ulimit -l` allows less than the 128 MiB", "memlock=-1")
    check(findings["test-tcp"], "ok")


def test_rdma_ports_that_are_not_active_are_explained(doctor_with_ports):
    findings = doctor_with_ports(["2: INIT", "1: DOWN"], works=False, TOWLINE_TRANSPORTS="rdma")
    states = "mlx5_0:1 is INIT, mlx5_0:2 is DOWN"
    check(findings["rdma-ports"], "failed", f"{states}, so RDMA has no port", "subnet manager")
    assert "rdma" not in findings


def test_missing_ucx_fails_where_rdma_is_the_only_way_to_other_hosts(doctor_with_ports):
    env = {"TOWLINE_UCX_LIBRARY": "/nowhere/libucp.so.0", "TOWLINE_TRANSPORTS": "rdma"}
    check(doctor_with_ports(["4: ACTIVE"], works=False, **env)["ucx"], "failed", "libucx0")


def test_filter_that_kills_a_process_that_starts_ucx_is_named(doctor_with_ports):
    def confine():
        forbid_cross_process_copies(kill=True)

    findings = doctor_with_ports(["4: ACTIVE"], confine, UCX_MODULES="all")
    check(findings["rdma"], "warning", "seccomp", "UCX_MODULES=^cma")


def test_filter_that_forbids_copies_is_named_and_messages_still_pass(doctor):
    findings = doctor(forbid_cross_process_copies)
    check(findings["single-copy"], "warning", "seccomp", "process_vm_readv")
    check(findings["test-shm"], "ok")


def test_filter_that_kills_for_copies_fails_until_its_cure_is_applied(doctor):
    def confine():
        forbid_cross_process_copies(kill=True)

    findings = doctor(confine, works=False)
    check(findings["single-copy"], "failed", "seccomp", "TOWLINE_SINGLE_COPY=off")
    check(findings["test-shm"], "failed", "Bad system call")
    findings = doctor(confine, env={"TOWLINE_SINGLE_COPY": "off"})
    check(findings["single-copy"], "note", "turned off")


def test_process_that_changed_its_user_is_told_how_to_allow_copies(doctor):
    def cured():
        drop_root()
        set_dumpable = 4
        assert ctypes.CDLL(None).prctl(set_dumpable, ctypes.c_ulong(1)) == 0

    require("setpriv", f"--reuid={NOBODY}", "true")
    findings = doctor(drop_root, env=SHM_ALONE)
    check(findings["single-copy"], "warning", "dumpable", "PR_SET_DUMPABLE")
    check(doctor(cured, env=SHM_ALONE)["single-copy"], "ok")


@pytest.mark.parametrize(
    ("scope", "verdict", "cure"),
    [
        (1, "note", "TOWLINE_SINGLE_COPY=on makes large messages about a quarter faster, but lets"),
        (2, "warning", "ptrace_scope=1"),
        (3, "warning", "reboot"),
    ],
)
def test_yama_is_named_only_when_copies_are_refused(doctor, scope, verdict, cure):
    """Its setting is a stand-in, and the refusal comes from a change of user."""
    options = {"prefix": yama_stand_in(scope), "env": SHM_ALONE}
    check(doctor(drop_root, **options)["single-copy"], verdict, f"ptrace_scope {scope}", cure)
    check(doctor(**options)["single-copy"], "ok")


@pytest.mark.parametrize(("proc", "verdict"), [(["--mount-proc"], "ok"), ([], "warning")])
def test_own_pid_namespace_is_noted(doctor, proc, verdict):
    prefix = ["unshare", "--pid", "--fork", "--kill-child", *proc]
    require(*prefix, "true")
    findings = doctor(prefix=prefix, env=SHM_ALONE)
    check(findings["container"], "note", "PID namespace", "--pid")
    check(findings["single-copy"], verdict, "allowed")


def test_small_dev_shm_is_not_in_the_way(doctor):
    script = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", "--ipc", "sh", "-c", script, "sh"]
    require(*prefix, "true")
    findings = doctor(prefix=prefix)
    check(findings["single-copy"], "ok")
    check(findings["test-tcp"], "ok")


@pytest.mark.parametrize(("hard", "cure"), [(2048, "ulimit -n 2048"), (256, "hard limit")])
def test_few_descriptors_are_a_warning(doctor, hard, cure):
    findings = doctor(limit(resource.RLIMIT_NOFILE, 256, hard), env=SHM_ALONE)
    check(findings["open-files"], "warning", "is 256", cure)


def test_too_few_descriptors_for_a_peer_fail(doctor):
    findings = doctor(lambda: limit(resource.RLIMIT_NOFILE, descriptors() + 4)(), works=False)
    check(findings["test-shm"], "failed", "ulimit -n")


def test_promised_number_of_peers_fits(doctor, spawn, new_node, link):
    def crowd(parent, addresses):
        limit(resource.RLIMIT_NOFILE, 80)()
        with towline.Node() as caller:
            return len([caller.connect(address).wait() for address in addresses])

    text = doctor(limit(resource.RLIMIT_NOFILE, 80))["open-files"]["text"]
    count = int(re.search({"shm": r"(\d+) peers", "tcp": r"(\d+) over"}[link], text)[1])
    addresses = [new_node().listen().address for _ in range(count)]
    assert spawn(crowd, addresses).join() == count > 10


def test_other_limits_are_reported_when_they_are_set(doctor):
    def confine():
        limit(resource.RLIMIT_MEMLOCK, 64 << 10)()
        limit(resource.RLIMIT_AS, 64 << 30)()
        limit(resource.RLIMIT_FSIZE, 64 << 10)()
        limit(resource.RLIMIT_NPROC, 255)()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    findings = doctor(confine, env=SHM_ALONE, works=False)
    check(findings["locked-memory"], "ok", "64 KiB")
    check(findings["address-space"], "note", f"{64 << 20} KiB", "ulimit -v")
    check(findings["file-size"], "failed", "65536", "ulimit -f")
    check(findings["test-shm"], "failed")
    check(findings["threads"], "warning", "255", "ulimit -u")
    check(findings["cores"], "note", "one core")
