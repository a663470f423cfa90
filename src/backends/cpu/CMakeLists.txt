option(CLEARHEAD_WITH_HIGHWAY "Write the x86 kernels' vector operations with Highway, if it is installed" ON)

# Each target names its own instructions in the source, so no file needs -m flags.
add_library(clearhead_cpu OBJECT
  cpu_backend.cpp gatherer.cpp instruction_sets.cpp mask_tiles.cpp row_reductions.cpp schedule.cpp
  targets/amx.cpp targets/avx2.cpp targets/avx512.cpp targets/avx512_bf16.cpp targets/portable.cpp
  tangents.cpp targets/avx2_tangents.cpp targets/avx512_tangents.cpp targets/portable_tangents.cpp)
target_link_libraries(clearhead_cpu PRIVATE clearhead_internal)
target_compile_options(clearhead_cpu PRIVATE -ffp-contract=fast -fno-math-errno)
if(CLEARHEAD_SANITIZE)
  # Fully optimised, the instrumented kernels take minutes to compile.
  target_compile_options(clearhead_cpu PRIVATE -O1 -g1)
endif()

# Only Highway's headers are used, so the built library does not depend on it.
if(CLEARHEAD_WITH_HIGHWAY)
  find_path(CLEARHEAD_HIGHWAY_INCLUDE_DIR hwy/highway.h HINTS ENV CONDA_PREFIX PATH_SUFFIXES include)
endif()
if(CLEARHEAD_WITH_HIGHWAY AND CLEARHEAD_HIGHWAY_INCLUDE_DIR)
  target_include_directories(clearhead_cpu SYSTEM PRIVATE "${CLEARHEAD_HIGHWAY_INCLUDE_DIR}")
  target_compile_definitions(clearhead_cpu PRIVATE CLEARHEAD_WITH_HIGHWAY)
else()
  message(STATUS "Without Highway: the cpu backend uses the compiler's own vectors")
endif()
