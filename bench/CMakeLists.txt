add_executable(pingpong pingpong.c)
target_link_libraries(pingpong PRIVATE towline)
