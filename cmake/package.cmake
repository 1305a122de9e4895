# Installs the core for find_package(vramgov), as vramgov::core.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/vramgov)
set(header_folder ${CMAKE_INSTALL_INCLUDEDIR}/vramgov)

set_target_properties(vramgov_core PROPERTIES EXPORT_NAME core)
install(TARGETS vramgov_core EXPORT vramgov-targets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${header_folder})
install(DIRECTORY ${core_folders} DESTINATION ${header_folder} FILES_MATCHING PATTERN *.h)
install(EXPORT vramgov-targets NAMESPACE vramgov:: DESTINATION ${package_folder})
write_basic_package_version_file(vramgov-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/vramgov-config.cmake ${PROJECT_BINARY_DIR}/vramgov-config-version.cmake
        DESTINATION ${package_folder})
