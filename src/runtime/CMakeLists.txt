# libanynpu holds all runtime state, so that the C API and PyTorch see the same streams.
# libanynpu_cuda is loaded by it at run time. The operators add their sources to both.

file(GLOB sources CONFIGURE_DEPENDS *.cpp host/*.cpp memory/*.cpp rules/*.cpp sanitizer/*.cpp)
add_library(anynpu SHARED ${sources})
target_include_directories(anynpu PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_link_libraries(anynpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Worker threads and fork handlers outlive a dlclose().
target_link_options(anynpu PRIVATE LINKER:-z,nodelete)
install(TARGETS anynpu EXPORT anynpu LIBRARY DESTINATION ${ANYNPU_LIB_DIR})

# The tables of rules/ are compiled in, as string literals.
foreach(table operators.txt sources.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS rules/${table})
  file(READ rules/${table} text)
  string(REGEX REPLACE "  +" " " text "${text}")
  file(CONFIGURE OUTPUT tables/${table}.inc CONTENT "R\"table(@text@)table\"\n" @ONLY)
endforeach()
set_source_files_properties(rules/claims.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/tables)

if(ANYNPU_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS cuda/*.cu)
  add_library(anynpu_cuda MODULE ${sources})
  target_link_libraries(anynpu_cuda PRIVATE anynpu)
  install(TARGETS anynpu_cuda LIBRARY DESTINATION ${ANYNPU_LIB_DIR})

  # The runtime must know which GPUs the kernels can run on without initialising CUDA.
  string(REGEX MATCHALL "[0-9]+" capabilities "${CMAKE_CUDA_ARCHITECTURES};")
  list(APPEND capabilities 1000)
  list(SORT capabilities COMPARE NATURAL)
  list(GET capabilities 0 lowest)
  if(lowest EQUAL 1000)  # A keyword such as "native".
    set(lowest 0)
  endif()
  string(REGEX MATCH "^[0-9]+" cuda_major "${CMAKE_CUDA_COMPILER_VERSION}")
  set_source_files_properties(gpu_probe.cpp PROPERTIES COMPILE_DEFINITIONS
      "ANYNPU_CUDA_MAJOR=${cuda_major};ANYNPU_MIN_CAPABILITY=${lowest}")
endif()
