add_library(clearhead_hopper OBJECT backend.cpp kernels.cpp schedule/order.cpp schedule/mask_plan.cpp passes.cpp
                                    schedule/packed_lists.cu
                                    schedule/pool_bits.cu prepare.cu backward/round_sums.cu
                                    tangents/general.cu tangents/passes.cpp tangents/plain.cu tensor_map.cpp)
target_sources(clearhead_hopper PRIVATE wide/collect.cu wide/families.cpp wide/homes.cu wide/kernels.cu
                                        wide/list_work.cu wide/passes.cpp)
target_sources(clearhead_hopper PRIVATE backward/saved_squares.cpp invariant/instances.cu schedule/mask_pieces.cu)

# Reading the headers takes longer than compiling a kernel, so kernels share files.
function(add_kernels name pass heads types variants)
  set(instances)
  foreach(variant IN LISTS variants)
    foreach(type IN LISTS types)
      string(APPEND instances "CLEARHEAD_INSTANTIATE(DType::${type}, ${heads}, Variant::${variant})\n")
    endforeach()
  endforeach()
  set(file "${CMAKE_CURRENT_BINARY_DIR}/${name}.cu")
  file(CONFIGURE OUTPUT "${file}" @ONLY CONTENT [[
#define CLEARHEAD_PASS_@pass@
#include "backends/hopper/instance.cu"
namespace clearhead::detail::hopper {
@instances@}
]])
  target_sources(clearhead_hopper PRIVATE "${file}")
endfunction()

# As shapes.hpp has it.
set(types bfloat16 float16)
set(panel_classes 64_64 128_128 192_128 256_256)
foreach(class ${panel_classes} 16_16 32_32 80_80 96_96 160_160 192_192)
  string(REPLACE "_" ", " heads ${class})
  string(REGEX MATCH "^[0-9]+" key_dim ${class})
  set(unmasked plain dropout)
  set(masked)
  set(general)
  if(class IN_LIST panel_classes)
    set(masked masked masked_dropout)
    set(general general)
    add_kernels(backward_${class}_masked backward "${heads}" "${types}" "${masked}")
    add_kernels(forward_${class}_masked forward "${heads}" "${types}" "${masked}")
  endif()
  if(key_dim GREATER 128)
    set(variants ${unmasked} ${masked})
    add_kernels(query_gradient_${class} query_gradient "${heads}" "${types}" "${variants}")
  endif()
  set(shared ${unmasked} ${general})
  add_kernels(backward_${class} backward "${heads}" "${types}" "${shared}")
  # nvcc emits other code for the forward's variants when they share a file; the published times are of this code.
  foreach(variant IN LISTS shared)
    add_kernels(forward_${class}_${variant} forward "${heads}" "${types}" ${variant})
  endforeach()
endforeach()

foreach(key_dim 160 192 256)
  add_kernels(query_product_${key_dim} query_product ${key_dim} "${types}" plain)
endforeach()

target_link_libraries(clearhead_hopper PRIVATE clearhead_internal)
# Exact division and assertions are calls, and a call makes ptxas serialise the wgmma instructions.
target_compile_definitions(clearhead_hopper PRIVATE NDEBUG)
# Not -gencode, which ccache takes for -g: it would then share no objects between build folders.
set(cuda_options --use_fast_math --expt-relaxed-constexpr --generate-code=arch=compute_90a,code=sm_90a)
target_compile_options(clearhead_hopper PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
set_target_properties(clearhead_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
