# Code that the GPU backends share.
file(GLOB sources CONFIGURE_DEPENDS *.cu *.cpp)
add_library(clearhead_gpu OBJECT ${sources})
target_link_libraries(clearhead_gpu PRIVATE clearhead_internal)
# Machine code for Ampere, Ada and Hopper; later GPUs compile the PTX.
set_target_properties(clearhead_gpu PROPERTIES CUDA_ARCHITECTURES "80-real;90")
