// Moves lengths and seeds between the CPU and the GPU that holds q.
#pragma once

#include <string>
#include <vector>

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail::runtime {

/// The room that upload_cpu_values needs: none unless q is on a GPU and some lengths or the seed are not.
size_t upload_bytes(const Arguments& arguments, const Params& params);

std::vector<std::string> upload_notes(const Arguments& arguments, const Params& params);

/// Queues one copy of them all to `destination`, and points `params` there.
void upload_cpu_values(const Arguments& arguments, Params& params, void* destination, void* stream);

/// With CLEARHEAD_CHECK set, and outside graph capture, reads back the lengths that are on the GPU and checks them.
void check_gpu_lengths_if_asked(const Arguments& arguments, const Params& params, void* stream);

}  // namespace clearhead::detail::runtime
