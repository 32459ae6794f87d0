find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ext/*.c)
python_add_library(_core MODULE WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE towline_static Threads::Threads)
target_include_directories(_core PRIVATE ext)
target_compile_options(_core PRIVATE -Wall -Wextra)
set_target_properties(_core PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)

# The module exports only its entry point: its calls into the library are direct, and another
# libtowline in the process cannot take their place.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _core LIBRARY DESTINATION towline COMPONENT python)
