add_library(check_main STATIC check.cpp)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_compile_options(${name} PRIVATE ${VRAMGOV_WARNINGS})
  if(VRAMGOV_SANITIZE)
    target_compile_options(${name} PRIVATE -O0)  # optimizing it takes longer than running it
  endif()
  target_link_libraries(${name} PRIVATE vramgov_core check_main)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
set_tests_properties(store_test PROPERTIES COST 1)  # the longest starts first

target_link_libraries(dryrun_ledger_test PRIVATE vramgov_dryrun_books)
target_link_libraries(dryrun_memory_test PRIVATE vramgov_dryrun_books)
target_link_libraries(sandbox_overlay_test PRIVATE vramgov_sandbox_files)

# Each of these is its own stand-in for a library of NVIDIA's, which dlopen finds by that name.
target_link_options(cuda_driver_test PRIVATE -rdynamic LINKER:-soname,libcuda.so.1)
target_link_options(nvml_test PRIVATE -rdynamic LINKER:-soname,libnvidia-ml.so.1)

# The example, built as a project of its own against the installed package.
if(NOT VRAMGOV_PYTHON)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
  if(VRAMGOV_SANITIZE)
    set(flags -fsanitize=${VRAMGOV_SANITIZE})
  endif()
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME example
           COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp example
                   --build-generator ${CMAKE_GENERATOR}
                   --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_FLAGS=${flags}
                                   -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                   --test-command pieces 2GiB)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP package)
  set_tests_properties(example PROPERTIES FIXTURES_REQUIRED package
                       PASS_REGULAR_EXPRESSION "Pieces within 2.00 GiB: 16 16 16 16\n")
endif()
