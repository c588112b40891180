cmake_minimum_required(VERSION 3.16)
project(permute_with_ep_grad LANGUAGES CXX)

# Found after `eval "$(anynpu env)"`, or with -DCMAKE_PREFIX_PATH=<install prefix>.
find_package(anynpu REQUIRED HINTS $ENV{ASCEND_HOME_PATH})

add_executable(permute_with_ep_grad main.cpp)
target_link_libraries(permute_with_ep_grad PRIVATE anynpu::opapi)
