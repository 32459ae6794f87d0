"""Makes virtual environments, and installs into them, with uv."""

import contextlib
import importlib
import importlib.metadata
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from . import core

_SOURCES = "index_url", "extra_index_url", "find_links", "trusted_host", "index_strategy"

_log = logging.getLogger("xoscar.virtualenv.uv")


class UVVirtualEnvManager:
    """The environment at `env_path`. It sees the packages of the interpreter that it is made from.

    Xinference also calls the methods whose names start with an underscore.
    """

    process_packages = staticmethod(core.filter_requirements)

    def __init__(self, env_path: Path) -> None:
        self.env_path = env_path.resolve()
        self._installer: subprocess.Popen[str] | None = None
        self._cancelled = False

    @classmethod
    def is_available(cls) -> bool:
        """Whether uv is there."""
        return shutil.which(cls._get_uv_path()) is not None

    @staticmethod
    def _get_uv_path() -> str:
        if path := os.environ.get("XOSCAR_UV_PATH", "").strip():
            return path
        with contextlib.suppress(ImportError, FileNotFoundError):
            return str(importlib.import_module("uv").find_uv_bin())
        return "uv"

    def exists_env(self) -> bool:
        """Whether the environment has been made."""
        return (self.env_path / "pyvenv.cfg").exists()

    def create_env(self, python_path: Path | None = None, exists: str = "ignore") -> None:
        """Makes the environment. If it `exists`: "ignore" keeps it, "clear" replaces it, and
        "error" raises FileExistsError."""
        if exists not in ("ignore", "clear", "error"):
            raise ValueError(f'`exists` is "ignore", "clear" or "error", not {exists!r}')
        if self.exists_env():
            if exists == "error":
                raise FileExistsError(f"there is a virtual environment at {self.env_path}")
            if exists == "ignore":
                return
            self.remove_env()
        python = ["--python", str(python_path)] if python_path else []
        command = [self._get_uv_path(), "venv", "--system-site-packages", *python]
        subprocess.run([*command, str(self.env_path)], check=True)

    def remove_env(self) -> None:
        """Deletes the environment's folder."""
        shutil.rmtree(self.env_path, ignore_errors=True)

    def get_python_path(self) -> str | None:
        """Its interpreter, for append_sub_pool()'s `start_python`, or None before it is made."""
        return str(self.env_path / "bin/python") if self.env_path.exists() else None

    def get_lib_path(self) -> str:
        """Its site-packages."""
        return sysconfig.get_path("purelib", "venv", {"base": str(self.env_path)})

    def install_packages(self, packages: list[str], **options: Any) -> None:
        """Installs requirements in the syntax of `core`. Raises CalledProcessError.

        The options are pip's `index_url`, `extra_index_url`, `find_links`, `trusted_host` and
        `no_build_isolation`, and uv's `index_strategy`. `log` logs uv's output. `skip_installed`
        leaves out what this interpreter has. Other keywords are variables for markers.

        If it fails with `#system_NAME#` pinned, it is tried again with any version of NAME.
        """
        skip = os.environ.get("XOSCAR_VIRTUAL_ENV_SKIP_INSTALLED", "").strip() not in ("", "0")
        skip, log = options.pop("skip_installed", skip), options.pop("log", False)
        sources = {name: options.pop(name, None) for name in _SOURCES}
        flags = ["--no-build-isolation"] if options.get("no_build_isolation") else []
        self._cancelled = False

        def install(wanted: list[str], freed: Collection[str]) -> None:
            if skip:
                wanted = self._filter_packages_not_installed(wanted, freed, **sources)
            if wanted:
                self._run([*self._pip(sources), *flags, *["--no-deps"] * bool(skip), *wanted], log)

        pinned = self.process_packages(packages, **options)
        try:
            install(pinned, ())
        except subprocess.CalledProcessError:
            relaxed = self.process_packages([*map(core.unpinned, packages)], **options)
            if self._cancelled or relaxed == pinned:
                raise
            freed = [name for name, pin in zip(relaxed, pinned, strict=True) if name != pin]
            _log.warning("installing again, with any version of %s", ", ".join(freed))
            install(relaxed, {*map(canonicalize_name, freed)})

    def cancel_install(self) -> None:
        """From another thread, ends the uv that install_packages() waits for."""
        if installer := self._installer:
            self._cancelled = True
            installer.terminate()
            installer.wait()

    def _pip(self, sources: dict[str, Any]) -> list[str]:
        command = [self._get_uv_path(), "pip", "install", "--python", str(self.env_path)]
        for name, given in sources.items():
            for value in [given] if isinstance(given, str) else given or ():
                command += [f"--{name.replace('_', '-')}={value}"] if value else []
        return command

    def _run(self, command: list[str], log: bool) -> None:
        pipe = subprocess.PIPE if log else None
        with subprocess.Popen(command, stderr=pipe, text=True, errors="replace") as installer:
            self._installer = installer
            for line in installer.stderr or ():
                sys.stderr.write(line)
                _log.info("%s", line.rstrip())
        self._installer = None
        if installer.returncode:
            raise subprocess.CalledProcessError(installer.returncode, command)

    def _resolve_install_plan(
        self, specs: list[str], pinned: dict[str, str], **sources: Any
    ) -> list[str]:
        """What uv would install, each as "name==version", if the `pinned` keep their versions."""
        with tempfile.NamedTemporaryFile("w") as constraints:
            constraints.writelines(f"{name}=={version}\n" for name, version in pinned.items())
            constraints.flush()
            flags = "--dry-run", "--color=never", "--constraint", constraints.name
            plan = subprocess.run(
                [*self._pip(sources), *flags, *specs], capture_output=True, text=True, check=False
            )
        if plan.returncode:
            _log.error("%s", plan.stderr)
        plan.check_returncode()
        return re.findall(r"^ *\+ (\S+==\S+|\S+ @ \S+)", plan.stderr, re.MULTILINE)

    def _filter_packages_not_installed(
        self, packages: list[str], freed: Collection[str] = (), **sources: Any
    ) -> list[str]:
        """The packages and their dependencies, without those that this interpreter has.

        A package that is installed keeps its version if that will do, unless it is `freed`.
        """
        urls = [each for each in packages if core.is_url(each)]
        pinned, missing = {}, []
        for wanted in (Requirement(each) for each in packages if each not in urls):
            name, version = canonicalize_name(wanted.name), _installed(wanted.name)
            suits = version and wanted.specifier.contains(version, prereleases=True)
            if version and suits and name not in freed and not wanted.url:
                pinned[str(name)] = version
                if not wanted.extras:
                    continue
            missing.append(str(wanted))
        plan = self._resolve_install_plan(missing, pinned, **sources) if missing else []
        return urls + [
            each
            for each in plan
            if "==" not in each or _installed(each.partition("==")[0]) != each.partition("==")[2]
        ]


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
