# Installs the shared library and its headers, for pkg-config and for find_package(towline).
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/towline)

if(SKBUILD)
    # A wheel cannot hold symbolic links, so a linker script leads from -ltowline to the library.
    set(namelink NAMELINK_SKIP)
    file(GENERATE OUTPUT script/libtowline.so CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:towline>)\n")
    install(FILES ${PROJECT_BINARY_DIR}/script/libtowline.so TYPE LIB)
    # The loader does not search Python's packages, so programs must remember the folder.
    set(rpath " -Wl,-rpath,\${libdir}")
else()
    set_target_properties(towline PROPERTIES VERSION ${version})
endif()

install(TARGETS towline EXPORT towline LIBRARY ${namelink}
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/towline TYPE INCLUDE)
install(EXPORT towline NAMESPACE towline:: FILE towline-config.cmake DESTINATION ${package})
write_basic_package_version_file(towline-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/towline-config-version.cmake DESTINATION ${package})

# Paths are relative to the file, so that `cmake --install --prefix` and moving a prefix both work.
file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/towline.pc.in towline.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/towline.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
