# The static library, so that tests reach its insides.
add_library(test_support STATIC check.c nodes.c)
target_compile_definitions(test_support PUBLIC _GNU_SOURCE
                           PRIVATE TEST_CONFIG_HOME="${CMAKE_CURRENT_BINARY_DIR}/config")
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC towline_static Threads::Threads)

add_library(stand_in_driver SHARED ../cuda/stand_in.c)
set_target_properties(stand_in_driver PROPERTIES C_VISIBILITY_PRESET default)
target_link_libraries(stand_in_driver PRIVATE Threads::Threads)

file(GLOB suites CONFIGURE_DEPENDS test_*.c)
add_executable(c_tests ${suites})
target_link_libraries(c_tests PRIVATE test_support stand_in_driver)
foreach(suite ${suites})
    cmake_path(GET suite STEM name)
    add_test(NAME ${name} COMMAND c_tests ${name}.)
endforeach()

add_executable(c_faults faults.c under_faults.c stores_under_faults.c groups_under_faults.c)
target_link_libraries(c_faults PRIVATE test_support)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS faults.c)
file(STRINGS faults.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^[^,]*, ([a-z_0-9]+).*" "LINKER:--wrap=\\1")
target_link_options(c_faults PRIVATE ${wrapped})
foreach(link tcp shm)
    foreach(stage receiving closing destroying accessing calling)
        add_test(NAME faults_${stage}_${link} COMMAND c_faults ${stage}_survive_each_fault[${link}])
    endforeach()
endforeach()
if(NOT CMAKE_CROSSCOMPILING) # A cross compiler comes without OpenSSL.
    add_test(NAME faults_receiving_tls COMMAND c_faults receiving_survive_each_fault[tcp])
    set_tests_properties(faults_receiving_tls PROPERTIES ENVIRONMENT TOWLINE_ENCRYPT=1)
endif()
add_test(NAME faults_stores COMMAND c_faults stores_under_faults.)
foreach(stage forming collectives split)
    add_test(NAME faults_${stage} COMMAND c_faults groups_under_faults.${stage})
endforeach()

if(NOT TOWLINE_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    foreach(use exports headers pkg-config cmake)
        add_test(NAME installed_${use}
                 COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed/check.sh ${CMAKE_COMMAND}
                         ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR} ${use})
        set_tests_properties(installed_${use} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 120
                                                         ENVIRONMENT CC=${CMAKE_C_COMPILER})
    endforeach()
endif()
