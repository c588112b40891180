# Needs clang, and ANYNPU_SANITIZE with fuzzer-no-link. `make fuzz` builds and runs it.

add_executable(fuzz_c_api fuzz_c_api.cpp arguments.cpp)
target_link_libraries(fuzz_c_api PRIVATE opapi)
target_link_options(fuzz_c_api PRIVATE -fsanitize=fuzzer)
# Coverage of the harness would only distract the search.
target_compile_options(fuzz_c_api PRIVATE -fno-sanitize=fuzzer-no-link)
