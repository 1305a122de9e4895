include(CheckLinkerFlag)

add_library(vramgov_sandbox_files STATIC)
vramgov_add_folders(vramgov_sandbox_files files)
target_include_directories(vramgov_sandbox_files PUBLIC ..)
target_link_libraries(vramgov_sandbox_files PUBLIC vramgov_core)

add_executable(vramgov-sandbox main.cpp)
vramgov_add_folders(vramgov-sandbox calls trace)
target_link_libraries(vramgov-sandbox PRIVATE vramgov_sandbox_files)

# It starts without LD_LIBRARY_PATH, by which a newer compiler's C++ library is often found.
check_linker_flag(CXX -static-libstdc++ VRAMGOV_HAS_STATIC_LIBSTDCXX)
if(VRAMGOV_HAS_STATIC_LIBSTDCXX AND NOT VRAMGOV_SANITIZE)
  target_link_options(vramgov-sandbox PRIVATE -static-libstdc++ LINKER:--gc-sections)
endif()
