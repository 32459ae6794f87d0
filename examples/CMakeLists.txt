add_executable(messaging messaging.c)
target_link_libraries(messaging PRIVATE towline)
