"""How each library is started for one measurement.

Every process is pinned before it starts, with all its threads: rank 0 to one core, and rank 1 to
another (or to the same, where the job says so). That is also what mpiexec does by default.
"""

import csv
import ctypes.util
import dataclasses
import importlib.util
import itertools
import json
import os
import shutil
import sys
from dataclasses import dataclass
from typing import ClassVar, Literal

from sides.job import Job

from comparison.hosts import DEVICE
from comparison.processes import Crew, Failed, free_port, open_crew
from comparison.setting import Setting, ucx_wheel

# By metric: "seconds" (of one message), "cpu_share", "peer_bytes", "time_share", "byte_share".
Figures = dict[str, float]

Route = Literal["default", "tcp", "no single copy"]
Ucx = Literal["system", "wheel"]


class Missing(Failed):
    """This machine lacks what the measurement needs."""


@dataclass(frozen=True)
class Contender:
    """One library doing one job. Equal contenders in a row are measured once a round."""

    job: Job
    route: Route = dataclasses.field(default="default", kw_only=True)

    library: ClassVar[str]
    ours: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.library

    @property
    def team(self) -> "Contender":
        """Contenders with equal teams share their processes, where those are slow to start."""
        if self.job.sweep:
            return dataclasses.replace(self, job=dataclasses.replace(self.job, size=0))
        if self.job.area != "collectives":
            return self
        return dataclasses.replace(self, job=Job("allreduce", ranks=self.job.ranks))

    def measure(self, jobs: list[Job], setting: Setting) -> list[Figures]:
        """Does the jobs of its team, starting with its own."""
        try:
            with open_crew(len(jobs) * setting.seconds) as crew:
                return self.run(jobs, crew, setting)
        except OSError as error:
            raise Failed(str(error)) from error

    def run(self, jobs: list[Job], crew: Crew, setting: Setting) -> list[Figures]:
        raise NotImplementedError

    def pinned(self, setting: Setting, rank: int) -> list[object]:
        if self.job.area in ("actors", "engines", "tensors"):  # They start further processes.
            return ["taskset", "-c", ",".join(map(str, setting.cpus))]
        host = setting.hosts[rank].prefix if self.route == "tcp" else []
        return [*host, "taskset", "-c", setting.cpus[0 if self.job.one_core else rank % 2]]


@dataclass(frozen=True)
class PythonContender(Contender):
    """Runs the library's module in sides/."""

    borrows_towline: ClassVar[bool] = False  # A baseline that needs no peer installed.

    def run(self, jobs: list[Job], crew: Crew, setting: Setting) -> list[Figures]:
        order = {"jobs": [dataclasses.asdict(job) for job in jobs], "seconds": setting.seconds}
        (crew.directory / "job.json").write_text(json.dumps(order))
        own = self.ours or self.borrows_towline
        python = sys.executable if own else setting.peers / "bin/python"
        side = [python, "-m", f"sides.{self.job.area}.with_{self.library.lower()}", crew.directory]
        ranks = range(self.job.ranks)
        for a, b in itertools.permutations(ranks, 2):
            os.mkfifo(crew.directory / f"from-{a}-to-{b}")
        self.start(crew, setting, [[*self.pinned(setting, rank), *side, rank] for rank in ranks])
        crew.wait()
        return list(json.loads((crew.directory / "result.json").read_text()))

    def start(self, crew: Crew, setting: Setting, ranks: list[list[object]]) -> None:
        for command in ranks:
            crew.start(command, self.environment())

    def environment(self) -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class Towline(PythonContender):
    library = "towline"
    ours = True

    def environment(self) -> dict[str, str]:
        return {
            "default": {},
            "tcp": {"TOWLINE_TRANSPORTS": "tcp"},
            "no single copy": {"TOWLINE_SINGLE_COPY": "off"},
        }[self.route]


class Encrypted(Towline):
    def environment(self) -> dict[str, str]:
        return {**super().environment(), "TOWLINE_ENCRYPT": "1"}


class Unencrypted(Towline):
    """towline as the baseline of its encrypted self."""

    ours = False
    borrows_towline = True

    def environment(self) -> dict[str, str]:
        return {**super().environment(), "TOWLINE_ENCRYPT": "0"}


class Mpi4py(PythonContender):
    library = "mpi4py"

    def start(self, crew: Crew, setting: Setting, ranks: list[list[object]]) -> None:
        # Binding is left to taskset, as for the others. A user namespace makes anybody root.
        mpiexec = [setting.peers / "bin/mpiexec", "--allow-run-as-root", "--bind-to", "none"]
        programs = [word for command in ranks for word in (":", "-n", 1, *command)]
        env = self.environment()
        if self.route == "tcp":  # Both ranks must reach mpiexec's PMIx server.
            mpiexec = [*setting.hosts[0].prefix, *mpiexec]
            env |= {
                "PMIX_MCA_ptl_tcp_remote_connections": "1",
                "PMIX_MCA_ptl_base_if_include": DEVICE,
            }
        crew.start([*mpiexec, "--oversubscribe", *programs[1:]], env)

    def environment(self) -> dict[str, str]:
        parameters = {
            "default": {},
            "tcp": {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": DEVICE},
            "no single copy": {"pml": "ob1", "btl": "sm,self", "smsc": "^cma,knem,xpmem"},
        }[self.route]
        if self.job.ranks > 2:
            parameters["mpi_yield_when_idle"] = "1"
        return {f"OMPI_MCA_{name}": value for name, value in parameters.items()}


class Pyzmq(PythonContender):
    library = "pyzmq"

    @property
    def name(self) -> str:
        return "pyzmq" if self.job.blocking else "zmq.asyncio"


class Starway(PythonContender):
    library = "Starway"


class StarwayOnWheel(Starway):
    """Starway prefers the system's UCX, which may be older than the one that it was built for."""

    @property
    def name(self) -> str:
        return "Starway (wheel)"

    def environment(self) -> dict[str, str]:
        return {"STARWAY_USE_SYSTEM_UCX": "false"}


class Layer(PythonContender):
    """Runs the library's own module in sides/, unchanged, under `towline compat`."""

    ours = True

    def start(self, crew: Crew, setting: Setting, ranks: list[list[object]]) -> None:
        compat = [sys.executable, "-m", "towline", "compat", "--"]
        super().start(crew, setting, [[*compat, *command] for command in ranks])


class StarwayLayer(Layer):
    library = "Starway"


class UcxPy(PythonContender):
    library = "ucp"

    @property
    def name(self) -> str:
        return "UCX-Py"

    def run(self, jobs: list[Job], crew: Crew, setting: Setting) -> list[Figures]:
        if not any(setting.peers.glob("lib/python*/site-packages/ucp")):
            raise Missing(f"PyPI has no wheel of ucx-py-cu12: install yours in {setting.peers}")
        return super().run(jobs, crew, setting)


class UcpLayer(Layer):
    library = "ucp"


@dataclass(frozen=True)
class Nixl(PythonContender):
    errors: Literal["peer", "none"] = "peer"

    library = "NIXL"

    @property
    def name(self) -> str:
        return "NIXL" if self.errors == "peer" else "NIXL (errors off)"

    def environment(self) -> dict[str, str]:
        route = {"default": {}, "tcp": {"UCX_TLS": "tcp"}}[self.route]
        return {"BENCH_NIXL_ERRORS": self.errors, **route}


class NixlUntuned(Nixl):
    """With its progress thread in both processes, as by default."""

    @property
    def name(self) -> str:
        return "NIXL (defaults)"

    def environment(self) -> dict[str, str]:
        return {**super().environment(), "BENCH_NIXL_DEFAULTS": "1"}


class NixlLayer(Layer):
    library = "NIXL"

    def environment(self) -> dict[str, str]:
        # Its agents meet by their nodes' addresses, which must include that of the veth pair.
        return {**Nixl(self.job, route=self.route).environment(), "TOWLINE_INTERFACES": ""}


class OneRegistration(NixlLayer):
    """The layer as its own baseline."""

    ours = False
    borrows_towline = True

    @property
    def name(self) -> str:
        return "one registration"


class Mooncake(PythonContender):
    library = "Mooncake"

    def environment(self) -> dict[str, str]:
        # By default it refuses a batch of more than 2,048 blocks over TCP.
        return {"MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": str(2 * self.job.blocks)}


class Memcpy(PythonContender):
    library = "memcpy"


def require_gpu() -> None:
    try:
        driver = ctypes.CDLL(os.environ.get("TOWLINE_CUDA_LIBRARY") or "libcuda.so.1")
    except OSError:
        raise Missing("there is no CUDA driver") from None
    if driver.cuInit(0):
        raise Missing("there is no GPU")


class TowlineOnGpu(Towline):
    def environment(self) -> dict[str, str]:
        require_gpu()
        return super().environment()


class CudaMemcpy(PythonContender):
    library = "cudaMemcpy"
    borrows_towline = True

    def environment(self) -> dict[str, str]:
        require_gpu()
        return {}


class Gloo(PythonContender):
    library = "torch"

    @property
    def name(self) -> str:
        return "Gloo"

    def environment(self) -> dict[str, str]:
        device = DEVICE if self.route == "tcp" else "lo"
        return {"BENCH_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": device, "OMP_NUM_THREADS": "1"}


class Safetensors(PythonContender):
    library = "safetensors"

    def environment(self) -> dict[str, str]:
        return {"OMP_NUM_THREADS": "1"}


class TowlineBackend(PythonContender):
    library = "torch"
    ours = True

    @property
    def name(self) -> str:
        return "towline"

    def run(self, jobs: list[Job], crew: Crew, setting: Setting) -> list[Figures]:
        if importlib.util.find_spec("torch") is None:
            raise Missing(f"{sys.executable} has no torch")
        return super().run(jobs, crew, setting)

    def environment(self) -> dict[str, str]:
        return {"BENCH_BACKEND": "towline", "OMP_NUM_THREADS": "1"}


class Homebound(PythonContender):
    """Keeps files in the home directory, and so gets a temporary one."""

    def start(self, crew: Crew, setting: Setting, ranks: list[list[object]]) -> None:
        super().start(crew, setting, [["env", f"HOME={crew.directory}", *ranks[0]]])


class Xoscar(Homebound):
    library = "xoscar"


class Ray(Homebound):
    library = "Ray"

    def environment(self) -> dict[str, str]:
        # The second keeps it on loopback, on Linux too.
        return {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Engine(Homebound):
    """Runs in towline's own environment, whatever carries the bytes."""

    carrier: str

    ours = True

    @property
    def name(self) -> str:
        return "towline" if "towline" in self.carrier else f"{self.library} ({self.carrier})"

    def run(self, jobs: list[Job], crew: Crew, setting: Setting) -> list[Figures]:
        if importlib.util.find_spec(self.library.lower()) is None:
            raise Missing(f"{sys.executable} has no {self.library}: install towline's extra `dev`")
        return super().run(jobs, crew, setting)

    def environment(self) -> dict[str, str]:
        return {**super().environment(), "BENCH_CARRIER": self.carrier}


class OnDask(Engine):
    library = "Dask"


class OnRay(Engine, Ray):
    pass


class RayOnNixl(Ray):
    @property
    def name(self) -> str:
        return "Ray (nixl)"

    def environment(self) -> dict[str, str]:
        return {**super().environment(), "BENCH_CARRIER": "nixl"}


class TowlineC(Contender):
    """Runs pingpong.c."""

    library = "towline"
    ours = True

    def run(self, jobs: list[Job], crew: Crew, setting: Setting) -> list[Figures]:
        program = setting.build / "bench/pingpong"
        if not program.exists():
            raise Failed(f"{program} is not built: run `make compare`, or set TOWLINE_BUILD_DIR")
        address = f"127.0.0.1:{free_port()}"
        crew.start([*self.pinned(setting, 1), program, "listen", address], {})
        command = [*self.pinned(setting, 0), program, "connect", address, setting.seconds]
        client = crew.start(command, {})
        crew.wait()
        return [json.loads(client.output())]


@dataclass(frozen=True)
class Perftest(Contender):
    """UCX's own benchmark, in C. It brings its own memory, and does not check the bytes."""

    ucx: Ucx

    library = "ucx_perftest"

    @property
    def name(self) -> str:
        return f"{self.library} ({self.ucx})"

    def run(self, jobs: list[Job], crew: Crew, setting: Setting) -> list[Figures]:
        program, env = self.program()
        port = free_port()
        server = crew.start([*self.pinned(setting, 1), program, "-p", port], env)
        crew.wait_for_listener(server, port)
        command = [program, "127.0.0.1", "-p", port, *self.test(setting.seconds), "-f", "-v"]
        client = crew.start([*self.pinned(setting, 0), *command], env)
        crew.wait()
        table = [line for line in client.output().splitlines() if line.count(",") >= 7]
        if len(table) < 2:
            raise client.failure()
        return [{"seconds": float(list(csv.DictReader(table))[-1]["overall_lat"]) * 1e-6}]

    def program(self) -> tuple[str, dict[str, str]]:
        if self.ucx == "wheel":
            wheel = ucx_wheel()
            return str(wheel / "bin/ucx_perftest"), {"LD_LIBRARY_PATH": str(wheel / "lib")}
        if program := shutil.which("ucx_perftest"):
            return program, {}
        raise Missing("the system has no ucx_perftest")

    def test(self, seconds: float) -> list[object]:
        # It takes a count and no duration, so the count assumes 0.5 µs a repeat and 8 GB/s.
        count = max(8, round(seconds / (0.5e-6 + self.job.size / 8e9)))
        test = {"pingpong": "tag_lat", "stream": "tag_bw"}[self.job.work]
        return ["-t", test, "-s", self.job.size, "-n", count, "-w", count // 4]
