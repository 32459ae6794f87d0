# The static library, so that tests reach its insides.
add_library(test_support STATIC check.c)
target_compile_definitions(test_support PUBLIC _GNU_SOURCE)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC towline_static Threads::Threads)

file(GLOB suites CONFIGURE_DEPENDS test_*.c)
add_executable(c_tests ${suites})
target_link_libraries(c_tests PRIVATE test_support)
foreach(suite ${suites})
    cmake_path(GET suite STEM name)
    add_test(NAME ${name} COMMAND c_tests ${name}.)
endforeach()
