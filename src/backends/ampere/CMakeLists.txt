# One source for each pass, element type and head size, so that they compile in parallel.
set(instances)
foreach(dtype bfloat16 float16 float32)
  foreach(dim 32 64 128 256 512)
    foreach(backward 0 1)
      set(instance "${CMAKE_CURRENT_BINARY_DIR}/instance_${dtype}_${dim}_${backward}.cu")
      file(CONFIGURE OUTPUT "${instance}" CONTENT [[
#define CLEARHEAD_DTYPE @dtype@
#define CLEARHEAD_DIM @dim@
#define CLEARHEAD_BACKWARD @backward@
#include "backends/ampere/instance.cu"
]] @ONLY)
      list(APPEND instances "${instance}")
    endforeach()
  endforeach()
endforeach()

add_library(clearhead_ampere OBJECT backend.cpp passes.cpp backward_ends.cu list_work.cu invariant_instances.cu
                                    ${instances})
target_link_libraries(clearhead_ampere PRIVATE clearhead_internal)
clearhead_compile_for_gpus(clearhead_ampere)

# One small instance of each pass for every GPU of a wheel, so that a build for fewer can see that they still compile.
list(FILTER instances INCLUDE REGEX "_bfloat16_32_[01]\\.cu$")
add_library(clearhead_ampere_sample OBJECT EXCLUDE_FROM_ALL ${instances})
target_link_libraries(clearhead_ampere_sample PRIVATE clearhead_internal)
clearhead_compile_for_gpus(clearhead_ampere_sample MACHINE_CODE ${CLEARHEAD_ALL_ARCHITECTURES})

# Likewise every other kernel that is not Hopper's own, for the oldest of them, which lacks the most instructions.
file(GLOB others CONFIGURE_DEPENDS ../gpu/*.cu ../mma/*.cu ../reference/*.cu ../../masks/*.cu)
add_library(clearhead_oldest_sample OBJECT EXCLUDE_FROM_ALL backward_ends.cu invariant_instances.cu list_work.cu ${others})
target_link_libraries(clearhead_oldest_sample PRIVATE clearhead_internal)
list(GET CLEARHEAD_ALL_ARCHITECTURES 0 oldest)
clearhead_compile_for_gpus(clearhead_oldest_sample MACHINE_CODE ${oldest} PTX ${oldest})
