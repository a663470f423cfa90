# The PyTorch binding, and an importable package around it in <build>/python.

clearhead_find_python_package(torch_package torch)
find_library(CLEARHEAD_TORCH_LIBRARY torch_cpu HINTS "${torch_package}/lib" NO_CACHE)
if(NOT CLEARHEAD_TORCH_LIBRARY OR NOT EXISTS "${torch_package}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "The Python package needs PyTorch 2.11 or later. Install it, or set Python_EXECUTABLE to an "
                      "interpreter that has it, or pass -DCLEARHEAD_WITH_TORCH=OFF for the C++ library alone.")
endif()

set(package "${PROJECT_BINARY_DIR}/python/clearhead")

add_library(clearhead_torch MODULE cudnn_operators.cpp operators.cpp pass.cpp tensors.cpp)
target_include_directories(clearhead_torch SYSTEM PRIVATE "${torch_package}/include")
target_compile_definitions(clearhead_torch PRIVATE TORCH_TARGET_VERSION=0x020B000000000000)  # the ABI of 2.11
target_link_libraries(clearhead_torch PRIVATE clearhead_parts "${CLEARHEAD_TORCH_LIBRARY}" ${CMAKE_DL_LIBS})
target_link_options(clearhead_torch PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
# No search path: whichever PyTorch is imported has loaded its libraries already.
set_target_properties(clearhead_torch PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}" SKIP_BUILD_RPATH ON)

if(CLEARHEAD_WITH_AUTOGRAD_NODE)
  # The name says which PyTorch it fits, so that no other loads it; see _direct_node.py.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${torch_package}/version.py")
  file(READ "${torch_package}/version.py" versions)
  string(REGEX REPLACE ".*\n__version__ = '([^']*)'.*" "\\1" torch_version "${versions}")
  string(REGEX REPLACE ".*\ngit_version = '([^']*)'.*" "\\1" torch_commit "${versions}")
  string(SUBSTRING "${torch_commit}" 0 8 torch_commit)
  find_library(c10_library c10 HINTS "${torch_package}/lib" NO_CACHE REQUIRED)

  add_library(clearhead_autograd MODULE autograd_node.cpp)
  target_include_directories(clearhead_autograd SYSTEM PRIVATE "${torch_package}/include")
  target_include_directories(clearhead_autograd PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_compile_options(clearhead_autograd PRIVATE -Wall -Wextra -Wshadow)
  target_link_libraries(clearhead_autograd PRIVATE "${CLEARHEAD_TORCH_LIBRARY}" "${c10_library}")
  target_link_options(clearhead_autograd PRIVATE LINKER:--no-undefined LINKER:-z,now)
  set_target_properties(clearhead_autograd PROPERTIES OUTPUT_NAME "clearhead_autograd-${torch_version}-${torch_commit}"
                        LIBRARY_OUTPUT_DIRECTORY "${package}" SKIP_BUILD_RPATH ON)
  add_dependencies(clearhead_torch clearhead_autograd)
  if(SKBUILD)
    install(TARGETS clearhead_autograd LIBRARY DESTINATION clearhead)
  endif()
endif()

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/python/clearhead"
     "${PROJECT_SOURCE_DIR}/python/clearhead/*.py" "${PROJECT_SOURCE_DIR}/python/clearhead/*.json"
     "${PROJECT_SOURCE_DIR}/python/clearhead/py.typed")
foreach(module IN LISTS modules)
  set(source "${PROJECT_SOURCE_DIR}/python/clearhead/${module}")
  add_custom_command(OUTPUT "${package}/${module}" DEPENDS "${source}"
                     COMMAND "${CMAKE_COMMAND}" -E copy "${source}" "${package}/${module}")
  list(APPEND copies "${package}/${module}")
endforeach()
add_custom_target(clearhead_python ALL DEPENDS ${copies} clearhead_torch)

if(SKBUILD)
  install(TARGETS clearhead_torch LIBRARY DESTINATION clearhead)
endif()
