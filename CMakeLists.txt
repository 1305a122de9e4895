cmake_minimum_required(VERSION 3.20)
project(vramgov LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "vramgov runs on Linux and WSL2 only. On Windows, install it inside WSL2.")
endif()

option(VRAMGOV_PYTHON "Build the Python extension" OFF)
option(VRAMGOV_TESTS "Build the core's tests" OFF)
set(VRAMGOV_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(VRAMGOV_WARNINGS -Wall -Wextra -Wshadow)
if(VRAMGOV_SANITIZE)
  add_compile_options(-fsanitize=${VRAMGOV_SANITIZE} -fno-sanitize-recover=all -g1 -O1
                      -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${VRAMGOV_SANITIZE})
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS
     core/base/*.cpp core/platform/*.cpp core/memory/*.cpp core/control/*.cpp core/split/*.cpp
     core/job/*.cpp core/estimate/*.cpp core/plan/*.cpp core/transfer/*.cpp core/store/*.cpp
     core/journal/*.cpp)
add_library(vramgov_core STATIC ${core_sources})
target_include_directories(vramgov_core PUBLIC core)
target_compile_options(vramgov_core PRIVATE ${VRAMGOV_WARNINGS})
target_link_libraries(vramgov_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(core/dryrun)
add_subdirectory(core/sandbox)

if(VRAMGOV_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_core PRIVATE vramgov_core)
  nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi DEPENDS _core
                    PYTHON_PATH $<TARGET_FILE_DIR:_core>)
  install(TARGETS _core LIBRARY DESTINATION vramgov)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION vramgov)
endif()

if(VRAMGOV_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
endif()
