# libclearhead.so and its CMake package, for C++ programs.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(clearhead SHARED)
add_library(clearhead::clearhead ALIAS clearhead)
target_link_libraries(clearhead PRIVATE clearhead_parts)
target_link_options(clearhead PRIVATE LINKER:--exclude-libs,ALL)
target_compile_features(clearhead INTERFACE cxx_std_17)
target_include_directories(clearhead INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                           "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set_target_properties(clearhead PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/clearhead")
write_basic_package_version_file(clearhead-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS clearhead EXPORT clearhead)
install(DIRECTORY include/clearhead TYPE INCLUDE)
install(EXPORT clearhead NAMESPACE clearhead:: FILE clearhead-config.cmake DESTINATION "${package_folder}")
install(FILES "${PROJECT_BINARY_DIR}/clearhead-config-version.cmake" DESTINATION "${package_folder}")
