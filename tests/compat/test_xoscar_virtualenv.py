"""xoscar's virtual environments. Every package comes from a folder that the test fills."""

import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from xoscar.virtualenv import VirtualEnvManager, get_virtual_env_manager

PYTEST = version("pytest")


@pytest.mark.parametrize(
    "requirement, kept",
    [
        ("a >= 1", "a>=1"),
        ("#system_pytest#", f"pytest=={PYTEST}"),
        ("#system_not_anywhere#", "not_anywhere"),
        ('#system_pytest# ; #engine# == "vllm"', f"pytest=={PYTEST}"),
        ('a ; #engine# == "sglang"', None),
        ('a ; #engine# != "sglang" and sys_platform == "linux"', "a"),
        ('a ; python_version < "3.9"', None),
        ('a ; "lin" in sys_platform', "a"),
        ('a ; #driver# > "12.9"', "a"),
        ('a ; #arch# >= "sm_90"', "a"),
        ("a ; not has_npu", "a"),
        ("git+https://example.org/a.git", "git+https://example.org/a.git"),
    ],
)
def test_requirements_are_pinned_and_chosen_by_their_markers(requirement, kept, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    variables = {"engine": "vllm", "driver": "12.10", "arch": "sm_100"}
    assert VirtualEnvManager.process_packages([requirement], **variables) == [kept] * bool(kept)


def add_wheel(folder, name, number, *needs):
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}"]
    with zipfile.ZipFile(folder / f"{name}-{number}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{number}.dist-info"
        lines = metadata + [f"Requires-Dist: {need}" for need in needs]
        wheel.writestr(f"{info}/METADATA", "\n".join(lines))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def manager(tmp_path, monkeypatch):
    pytest.importorskip("uv")
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "uv.toml").write_text("no-index = true\noffline = true\nno-cache = true\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    add_wheel(tmp_path, "pytest", PYTEST)
    add_wheel(tmp_path, "pytest", "999")
    add_wheel(tmp_path, "helper", "1")
    add_wheel(tmp_path, "model", "1", "helper", "pytest")
    add_wheel(tmp_path, "demanding", "1", "pytest>=999")
    manager = get_virtual_env_manager("uv", tmp_path / "env")
    manager.create_env(Path(sys.executable))
    return manager


def installed(manager):
    return sorted(each.stem for each in Path(manager.get_lib_path()).glob("*.dist-info"))


@pytest.mark.parametrize("skip", [False, True])
def test_install_may_leave_out_what_this_interpreter_has(manager, tmp_path, skip):
    options = {"find_links": str(tmp_path), "skip_installed": skip, "log": skip}
    manager.install_packages(["model", "#system_pytest#"], **options)
    assert installed(manager) == ["helper-1", "model-1"] + [f"pytest-{PYTEST}"] * (not skip)


@pytest.mark.parametrize("skip", [False, True])
def test_system_pin_gives_way_to_a_conflict_but_a_written_one_does_not(manager, tmp_path, skip):
    options = {"find_links": [str(tmp_path)], "skip_installed": skip}
    with pytest.raises(subprocess.CalledProcessError):
        manager.install_packages(["demanding", f"pytest=={PYTEST}"], **options)
    manager.install_packages(["demanding", "#system_pytest#"], **options)
    assert installed(manager) == ["demanding-1", "pytest-999"]


def test_environment_that_exists_is_kept_cleared_or_refused(manager, tmp_path):
    (mark := manager.env_path / "mark").touch()
    manager.create_env()
    with pytest.raises(FileExistsError):
        manager.create_env(exists="error")
    assert mark.exists()
    manager.create_env(Path(sys.executable), exists="clear")
    assert not mark.exists() and Path(manager.get_python_path()).exists()
    manager.remove_env()
    assert manager.get_python_path() is None
    with pytest.raises(ValueError):
        get_virtual_env_manager("conda", tmp_path)
