add_library(clearhead_reference OBJECT reference_backend.cpp)
target_link_libraries(clearhead_reference PRIVATE clearhead_internal)

if(CLEARHEAD_WITH_CUDA)
  target_sources(clearhead_reference PRIVATE on_gpu.cu parts_on_gpu.cu)
  # The driver compiles the PTX for any other GPU.
  clearhead_compile_for_gpus(clearhead_reference PTX 75)
endif()
