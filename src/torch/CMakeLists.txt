# The PyTorch binding, and an importable package around it in <build>/python.

clearhead_find_python_package(torch_package torch)
find_library(CLEARHEAD_TORCH_LIBRARY torch_cpu HINTS "${torch_package}/lib" NO_CACHE)
if(NOT CLEARHEAD_TORCH_LIBRARY OR NOT EXISTS "${torch_package}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "The Python package needs PyTorch 2.11 or later. Install it, or set Python_EXECUTABLE to an "
                      "interpreter that has it, or pass -DCLEARHEAD_WITH_TORCH=OFF for the C++ library alone.")
endif()

set(package "${PROJECT_BINARY_DIR}/python/clearhead")

add_library(clearhead_torch MODULE cache_operator.cpp cudnn_operators.cpp direct_call.cpp explain.cpp general_call.cpp
            hooks.cpp mask_operators.cpp pass.cpp schema.cpp tangent_call.cpp tensors.cpp
            ring/operators.cpp ring/partials.cpp ring/passes.cpp ring/ring.cpp ring/slices.cpp)
target_include_directories(clearhead_torch SYSTEM PRIVATE "${torch_package}/include")
target_compile_definitions(clearhead_torch PRIVATE TORCH_TARGET_VERSION=0x020B000000000000)  # the ABI of 2.11
target_link_libraries(clearhead_torch PRIVATE clearhead_parts "${CLEARHEAD_TORCH_LIBRARY}" ${CMAKE_DL_LIBS})
target_link_options(clearhead_torch PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
# No search path: whichever PyTorch is imported has loaded its libraries already.
set_target_properties(clearhead_torch PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}" SKIP_BUILD_RPATH ON)

if(CLEARHEAD_WITH_AUTOGRAD_NODE)
  include(AutogradNode.cmake)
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
