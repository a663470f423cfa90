# clearhead_internal: what every part of the library, and the tests, compile and link with.

find_package(Threads REQUIRED)

add_library(clearhead_internal INTERFACE)
target_include_directories(clearhead_internal INTERFACE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(clearhead_internal INTERFACE Threads::Threads)
target_compile_options(clearhead_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra;-Xfatbin=-compress-all>")

if(CLEARHEAD_WITH_CUDA)
  target_compile_definitions(clearhead_internal INTERFACE CLEARHEAD_WITH_CUDA)
  target_link_libraries(clearhead_internal INTERFACE CUDA::cudart_static)
endif()

set(CLEARHEAD_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined or thread")
if(CLEARHEAD_SANITIZE)
  set(flags -fsanitize=${CLEARHEAD_SANITIZE} -fno-sanitize-recover=all)
  target_compile_options(clearhead_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  target_link_options(clearhead_internal INTERFACE ${flags})
endif()
