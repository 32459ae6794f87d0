# Finds UCX's headers: the system's, or else those of the libucx wheel. The library itself is loaded
# at run time, so nothing links against it. Without the headers, UCX_INCLUDE_DIR is false.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
if(NOT UCX_INCLUDE_DIR)
    find_package(Python 3.11 QUIET COMPONENTS Interpreter)
    execute_process(
        COMMAND ${Python_EXECUTABLE} -c
                "import importlib.util as u; print(*u.find_spec('libucx').submodule_search_locations)"
        OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_path(UCX_INCLUDE_DIR ucp/api/ucp.h HINTS "${wheel}/include")
endif()
if(NOT UCX_INCLUDE_DIR)
    message(STATUS "UCX's headers were not found, so this build has no RDMA. For that, install "
                   "libucx-dev, or pass -DUCX_INCLUDE_DIR=...")
    return()
endif()

# Programs in the build folder load the UCX that lies beside those headers, which the loader may not
# know of. Installing removes the path. It is an RPATH, since a RUNPATH does not apply to the
# dlopen() that a sanitizer makes on a program's behalf.
cmake_path(SET ucx_libraries NORMALIZE "${UCX_INCLUDE_DIR}/../lib")
if(NOT SKBUILD AND EXISTS "${ucx_libraries}/libucp.so.0")
    list(APPEND CMAKE_BUILD_RPATH "${ucx_libraries}")
    add_link_options(LINKER:--disable-new-dtags)
endif()
