# clearhead_autograd: the autograd node in C++. Its name says which PyTorch it fits; see _call/operators.py.

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${torch_package}/version.py")
file(READ "${torch_package}/version.py" versions)
string(REGEX REPLACE ".*\n__version__ = '([^']*)'.*" "\\1" torch_version "${versions}")
string(REGEX REPLACE ".*\ngit_version = '([^']*)'.*" "\\1" torch_commit "${versions}")
string(SUBSTRING "${torch_commit}" 0 8 torch_commit)
set(node_name "clearhead_autograd-${torch_version}-${torch_commit}")
find_library(c10_library c10 HINTS "${torch_package}/lib" NO_CACHE REQUIRED)
set(node_sources "${CMAKE_CURRENT_SOURCE_DIR}/autograd_node.cpp" "${CMAKE_CURRENT_SOURCE_DIR}/view_gradient.cpp")
set(node_includes "${torch_package}/include" "${PROJECT_SOURCE_DIR}/src")
set(node_libraries "${CLEARHEAD_TORCH_LIBRARY}" "${c10_library}")

# It uses interfaces that any release may change, and a new PyTorch must not stop the rest from building.
if(torch_version VERSION_GREATER_EQUAL 2.17 AND NOT CLEARHEAD_NODE_COMPILES_FOR STREQUAL node_name)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(node_compiles SOURCES ${node_sources} NO_CACHE CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${node_includes}")
  unset(CMAKE_TRY_COMPILE_TARGET_TYPE)
  if(NOT node_compiles)
    message(WARNING "The C++ autograd node does not compile with PyTorch ${torch_version}. The one in Python will "
                    "serve, with the same results and more host time.")
    return()
  endif()
  set(CLEARHEAD_NODE_COMPILES_FOR "${node_name}" CACHE INTERNAL "")
endif()

add_library(clearhead_autograd MODULE ${node_sources})
target_include_directories(clearhead_autograd SYSTEM PRIVATE "${torch_package}/include")
target_include_directories(clearhead_autograd PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_options(clearhead_autograd PRIVATE -Wall -Wextra -Wshadow)
target_link_libraries(clearhead_autograd PRIVATE ${node_libraries})
# A missing symbol then fails the load, which Python survives, and not a call.
target_link_options(clearhead_autograd PRIVATE LINKER:-z,now)
set_target_properties(clearhead_autograd PROPERTIES OUTPUT_NAME "${node_name}" LIBRARY_OUTPUT_DIRECTORY "${package}"
                      SKIP_BUILD_RPATH ON)
add_dependencies(clearhead_torch clearhead_autograd)
if(SKBUILD)
  install(TARGETS clearhead_autograd LIBRARY DESTINATION clearhead)
endif()
