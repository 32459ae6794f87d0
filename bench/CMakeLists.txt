add_executable(pingpong pingpong.c)
target_link_libraries(pingpong PRIVATE towline)
add_executable(instructions instructions.c)
target_link_libraries(instructions PRIVATE towline)
