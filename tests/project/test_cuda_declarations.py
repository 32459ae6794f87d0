"""What the library declares of CUDA by hand, against NVIDIA's own header and assembler."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src/gpu"

CONSTANTS = {
    "TOW_CUDA_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
    "TOW_CUDA_NOT_READY": "CUDA_ERROR_NOT_READY",
    "TOW_CUDA_EVENT_UNTIMED": "CU_EVENT_DISABLE_TIMING",
    "INVALID_VALUE": "CUDA_ERROR_INVALID_VALUE",
    "ALREADY_MAPPED": "CUDA_ERROR_ALREADY_MAPPED",
    "OTHERS_ARE_CAPTURED": "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
    "STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "CAPTURE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "ENABLE_PEER_ACCESS": "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS",
    "TOW_CUDA_PORTABLE_AND_MAPPED": "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP",
    "REGISTER_READ_ONLY": "CU_MEMHOSTREGISTER_READ_ONLY",
    "DEVICE_MEMORY": "CU_MEMORYTYPE_DEVICE",
    "MEMORY_TYPE": "CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
    "BUFFER_ID": "CU_POINTER_ATTRIBUTE_BUFFER_ID",
    "DEVICE_ORDINAL": "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
    "IS_LEGACY_CUDA_IPC_CAPABLE": "CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE",
    "IS_MANAGED": "CU_POINTER_ATTRIBUTE_IS_MANAGED",
    "IS_GPU_DIRECT_RDMA_CAPABLE": "CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE",
    "GPU_DIRECT_RDMA_WRITES_ORDERING": "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING",
    "GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER": "CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER",
    "RANGE_START": "CU_POINTER_ATTRIBUTE_RANGE_START_ADDR",
    "RANGE_SIZE": "CU_POINTER_ATTRIBUTE_RANGE_SIZE",
    "HANDLE_TYPES": "CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES",
    "POOL": "CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE",
    "MAPPING_SIZE": "CU_POINTER_ATTRIBUTE_MAPPING_SIZE",
    "MAPPING_START": "CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR",
    "BLOCK_ID": "CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID",
    "TOW_CUDA_BY_FD": "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
    "ON_DEVICE": "CU_MEM_LOCATION_TYPE_DEVICE",
    "READ_AND_WRITE": "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
}

# Handles are declared as plain pointers, so two prototypes agree if their parameters' sizes do.
PROLOGUE = """
#include <cstddef>
#include <cuda.h>
#include <string_view>
#include <type_traits>
struct tow_gpu_handle { char bytes[64]; };
static_assert(sizeof(CUmemAccessDesc) == 12 && offsetof(CUmemAccessDesc, location.id) == 4);
template <size_t...> struct sizes {};
template <class R, class... P> sizes<sizeof(R), sizeof(P)...> sizes_of(R (*)(P...));
#define TEXT(x) #x
#define EXPANDED(x) std::string_view(TEXT(x))
#define X(name, suffix, ...) \\
    static_assert(EXPANDED(name) == #name suffix, #name); \\
    static_assert(std::is_same_v<decltype(sizes_of(name)), \\
                                 decltype(sizes_of((int (*)(__VA_ARGS__))0))>, #name);
"""


def from_wheel(package, name):
    try:
        return next(f.locate() for f in importlib.metadata.files(package) if f.name == name)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs the package {package}")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_prototypes_and_constants_are_those_of_the_header():
    header = from_wheel("nvidia-cuda-runtime-cu12", "cuda.h")
    text = "".join(path.read_text() for path in sorted(SOURCES.glob("*.[ch]")))
    table = re.search(r"#define TOW_CUDA_TABLE(.*\\\n)+.*\n", text)[0]
    program = f"{PROLOGUE}{table}TOW_CUDA_TABLE(X)\n"
    for ours, theirs in CONSTANTS.items():
        [value] = set(re.findall(rf"\b{ours} = (\d+)", text))
        program += f"static_assert(({theirs}) == {value});\n"
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{header.parent}", "-xc++", "-"]
    result = subprocess.run(command, input=program, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_kernel_assembles(tmp_path, architecture):
    literals = re.findall(r'".*\\n"', (SOURCES / "kernel.c").read_text())
    (tmp_path / "kernel.ptx").write_text("".join(map(ast.literal_eval, literals)))
    command = [from_wheel("nvidia-cuda-nvcc-cu12", "ptxas"), f"-arch={architecture}"]
    subprocess.run([*command, "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    assert b"towline_copy" in (tmp_path / "kernel.cubin").read_bytes()
