add_library(clearhead_masks OBJECT lists.cpp tiles.cpp validate.cpp)
target_link_libraries(clearhead_masks PRIVATE clearhead_internal)

if(CLEARHEAD_WITH_CUDA)
  target_sources(clearhead_masks PRIVATE lists_on_gpu.cu)
  clearhead_compile_for_gpus(clearhead_masks PTX 75)  # wherever the reference runs
endif()
