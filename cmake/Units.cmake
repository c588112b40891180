# Compiles several .cpp files as one unit. Headers and templates cost far more than our own code, so
# this halves the build. The files of a unit must not share a private name.
#
# A unit is a folder, unless a pair `pattern name` in the other arguments gives its files another
# name; `alone` leaves each to itself. `name:N` starts a new unit after each N files.
function(anynpu_compile_in_units target)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    file(RELATIVE_PATH unit ${PROJECT_SOURCE_DIR}/src ${folder})
    set(rules ${ARGN})
    while(rules)
      list(POP_FRONT rules pattern name)
      if(source MATCHES ${pattern})
        set(unit ${name})
        break()
      endif()
    endwhile()
    if(unit MATCHES "(.*):(.*)")
      math(EXPR count_${CMAKE_MATCH_1} "${count_${CMAKE_MATCH_1}} + 1")
      math(EXPR number "${count_${CMAKE_MATCH_1}} / ${CMAKE_MATCH_2}")
      set(unit ${CMAKE_MATCH_1}_${number})
    endif()
    if(NOT unit STREQUAL "alone")
      string(MAKE_C_IDENTIFIER ${unit} unit)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${unit})
    endif()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes every included file for a header, whose types should not hold private ones.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
