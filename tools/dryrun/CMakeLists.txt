include(CheckLinkerFlag)

add_library(vramgov_dryrun_books STATIC)
vramgov_add_folders(vramgov_dryrun_books books)
target_include_directories(vramgov_dryrun_books PUBLIC .. ${PROJECT_SOURCE_DIR}/core)

# A sanitizer's runtime must be the first library of a process, which a preloaded one prevents.
if(VRAMGOV_SANITIZE)
  return()
endif()

add_library(vramgov_dryrun SHARED)
vramgov_add_folders(vramgov_dryrun api linking)
target_link_libraries(vramgov_dryrun PRIVATE vramgov_dryrun_books Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(vramgov_dryrun PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# Its dlsym ends in a tail call, in a debug build too.
set_source_files_properties(linking/symbols.cpp PROPERTIES COMPILE_OPTIONS
                            "-O2;-foptimize-sibling-calls")

# Loading the system's C++ library first would hide a newer one that the program brings (conda).
check_linker_flag(CXX -static-libstdc++ VRAMGOV_HAS_STATIC_LIBSTDCXX)
if(VRAMGOV_HAS_STATIC_LIBSTDCXX)
  target_link_options(vramgov_dryrun PRIVATE -static-libstdc++ LINKER:--gc-sections)
endif()

# Plain files with the version in their name, since a wheel cannot hold links.
foreach(name cuda nvidia-ml)
  add_library(vramgov_dryrun_${name} SHARED stand_in.cpp)
  set_target_properties(vramgov_dryrun_${name} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.1)
  target_link_options(vramgov_dryrun_${name} PRIVATE LINKER:--as-needed)
endforeach()
