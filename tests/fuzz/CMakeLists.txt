# The target `fuzzers` links only with clang, and with fuzzer-no-link in TOWLINE_SANITIZE.
add_library(fuzz_rig OBJECT EXCLUDE_FROM_ALL rig.c remote.c process_vm.c)
target_compile_definitions(fuzz_rig PUBLIC _GNU_SOURCE)
target_include_directories(fuzz_rig PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_rig PUBLIC towline_static)
target_link_options(fuzz_rig INTERFACE -fsanitize=fuzzer
                    LINKER:--wrap=posix_memalign,--wrap=process_vm_readv,--wrap=process_vm_writev)

add_custom_target(fuzzers)
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
if(NOT UCX_INCLUDE_DIR)
    list(FILTER targets EXCLUDE REGEX "/fuzz_ucx.c$")
endif()
foreach(source ${targets})
    cmake_path(GET source STEM name)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    target_link_libraries(${name} PRIVATE fuzz_rig)
    add_dependencies(fuzzers ${name})
endforeach()
target_link_options(fuzz_groups PRIVATE
                    LINKER:--wrap=tow_cm_connect,--wrap=tow_connect_found_nobody,--wrap=tow_address_decode
                    LINKER:--wrap=tow_connect_opening_peer)
if(UCX_INCLUDE_DIR)
    target_include_directories(fuzz_ucx SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
    target_link_options(fuzz_ucx PRIVATE
                        LINKER:--wrap=tow_ucx_load,--wrap=tow_rdma_list_ports,--wrap=tow_rdma_may_lock)
endif()
