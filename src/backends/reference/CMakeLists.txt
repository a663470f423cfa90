add_library(clearhead_reference OBJECT reference_backend.cpp)
target_link_libraries(clearhead_reference PRIVATE clearhead_internal)

if(CLEARHEAD_WITH_CUDA)
  target_sources(clearhead_reference PRIVATE on_gpu.cu)
  # The driver compiles the PTX for any other GPU.
  set_target_properties(clearhead_reference PROPERTIES CUDA_ARCHITECTURES "75-virtual;80-real;90-real")
endif()
