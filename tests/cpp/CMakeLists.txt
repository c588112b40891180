# The runtime's tests, on the host engine. They need no PyTorch, so they can run under sanitizers.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(cpp_tests ${sources})
target_include_directories(cpp_tests PRIVATE .)
target_link_libraries(cpp_tests PRIVATE anynpu Threads::Threads)
