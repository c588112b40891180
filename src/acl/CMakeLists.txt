# CANN's libraries. They hold only the C functions: the state that they share is in libanynpu.

# The releases whose interface we follow, for programs that look for one.
set(cann_version 9.1.0)
set(driver_version 25.5.0)

set(headers ${PROJECT_SOURCE_DIR}/include)
cmake_path(SET include_dir NORMALIZE ${ANYNPU_CANN_DIR}/include)
cmake_path(SET package_dir NORMALIZE ${ANYNPU_CANN_DIR}/share/cmake/anynpu)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
target_sources(anynpu PRIVATE ${sources})
target_include_directories(anynpu PUBLIC $<BUILD_INTERFACE:${headers}>)

function(anynpu_add_c_library name)
  add_library(${name} SHARED ${ARGN})
  add_library(anynpu::${name} ALIAS ${name})
  target_link_libraries(${name} PRIVATE anynpu)
  target_include_directories(${name} INTERFACE
      $<BUILD_INTERFACE:${headers}> $<INSTALL_INTERFACE:${include_dir}>)
  # Executors and queued work point into these libraries, so they are never unloaded.
  target_link_options(${name} PRIVATE
      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
  install(TARGETS ${name} EXPORT anynpu LIBRARY DESTINATION ${ANYNPU_LIB_DIR})
endfunction()

foreach(name ascendcl nnopbase)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  anynpu_add_c_library(${name} ${sources})
endforeach()
anynpu_add_c_library(hccl hccl.cpp)

# Programs look for the operators under either name.
include(opapi/entries.cmake)
anynpu_write_entries(${CMAKE_CURRENT_BINARY_DIR}/entries.cpp)
add_library(operators OBJECT ${CMAKE_CURRENT_BINARY_DIR}/entries.cpp)
target_link_libraries(operators PRIVATE anynpu)
foreach(name opapi opapi_transformer)
  anynpu_add_c_library(${name} $<TARGET_OBJECTS:operators>)
  target_link_libraries(${name} INTERFACE ascendcl nnopbase)
endforeach()

install(DIRECTORY ${headers}/ DESTINATION ${include_dir})

configure_file(ascend_toolkit_install.info.in ascend_toolkit_install.info @ONLY)
configure_file(driver_version.info.in driver/version.info @ONLY)
cmake_path(SET machine_dir NORMALIZE ${ANYNPU_CANN_DIR}/${CMAKE_SYSTEM_PROCESSOR}-linux)
foreach(folder ${ANYNPU_CANN_DIR} ${machine_dir})  # Programs look in either.
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ascend_toolkit_install.info DESTINATION ${folder})
endforeach()
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver DESTINATION ${ANYNPU_CANN_DIR})

include(CMakePackageConfigHelpers)
write_basic_package_version_file(anynpuConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT anynpu NAMESPACE anynpu:: FILE anynpuConfig.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/anynpuConfigVersion.cmake DESTINATION ${package_dir})
