#include "runtime/transfers.hpp"

#include <array>

#include "core/lengths.hpp"
#include "core/paging.hpp"
#include "core/switch.hpp"
#include "core/text.hpp"
#include "planner/likely_mistakes.hpp"
#include "runtime/gpu.hpp"

namespace clearhead::detail::runtime {
namespace {

/// An argument on the CPU, and where it goes among the uploaded values.
struct Upload {
  std::string_view name;
  Integers source;
  int64_t count;
  int64_t position;
};

std::vector<Upload> list_uploads(const Arguments& arguments, const Params& params) {
  std::vector<Upload> uploads;
  if (!arguments.q.device.is_gpu()) return uploads;
  const auto add = [&](std::string_view name, Integers source, int64_t count) {
    uploads.push_back({name, source, count, uploads.empty() ? 0 : uploads.back().position + uploads.back().count});
  };
  const auto add_list = [&](std::string_view name, const OptionalView& tensor, Integers source) {
    if (tensor && !tensor->device.is_gpu() && tensor->shape[0] > 0) add(name, source, tensor->shape[0]);
  };
  add_list("cu_seqlens_q", arguments.cu_seqlens_q, params.queries.starts);
  add_list("cu_seqlens_kv", arguments.cu_seqlens_kv, params.keys.starts);
  add_list("lengths_q", arguments.lengths_q, params.queries.lengths);
  add_list("lengths_kv", arguments.lengths_kv, params.keys.lengths);
  if (params.dropout.seed != nullptr && !arguments.seed->device.is_gpu()) {
    add("seed", {.data = params.dropout.seed, .wide = true}, 1);
  }
  return uploads;
}

bool same(const Integers& a, const Integers& b) {
  return a.data == b.data && a.stride == b.stride && a.wide == b.wide;
}

/// Points `integers` to a copy on the CPU, which the result owns.
std::vector<int64_t> read_back(const LengthSource& source, Integers& integers, void* stream) {
  if (!source.on_gpu() || source.tensor->shape[0] == 0) return {};
  const int64_t span = (source.tensor->shape[0] - 1) * integers.stride + 1;
  std::vector<int64_t> copy(span);
  copy_from_gpu(copy.data(), integers.data, span * size_of(source.tensor->dtype), stream);
  integers.data = copy.data();
  return copy;
}

/// `read` has its keys' lengths on the CPU, and its table on the GPU.
void check_table_on_gpu(Params read, void* stream) {
  Pages& pages = read.pages;
  if (read.batch == 0 || pages.most == 0) return;
  const int64_t span = (read.batch - 1) * pages.batch_stride + (pages.most - 1) * pages.table.stride + 1;
  std::vector<int64_t> copy(span);
  copy_from_gpu(copy.data(), pages.table.data, span * size_of(pages.table.wide ? DType::int64 : DType::int32), stream);
  pages.table.data = copy.data();
  check_page_entries(read);
}

/// Of the starts that are on the CPU, or of all if `read` points to host memory throughout.
std::vector<std::string> mistakes_in_starts(const Arguments& arguments, const Params& read, bool all) {
  std::vector<std::string> notes;
  if (!read.packed || read.placements != nullptr) return notes;  // a piece of a problem may have any shape
  if (read.paged()) return notes;                                // the table's rows confirm the number of sequences
  const auto look_at = [&](const LengthSources& sources, const Side& side) {
    if (!all && !sources.starts.on_cpu()) return;
    if (auto note = last_boundary_left_out(sources, side, read.batch)) notes.push_back(std::move(*note));
  };
  const LengthSources queries = query_sources(arguments);
  const LengthSources keys = key_sources(arguments);
  look_at(queries, read.queries);
  // Keys that share the queries' starts need no second note, and get a different one if they are more.
  if (keys.starts.tensor->data != queries.starts.tensor->data) look_at(keys, read.keys);
  return notes;
}

}  // namespace

size_t upload_bytes(const Arguments& arguments, const Params& params) {
  const std::vector<Upload> uploads = list_uploads(arguments, params);
  return uploads.empty() ? 0 : (uploads.back().position + uploads.back().count) * sizeof(int64_t);
}

std::vector<std::string> upload_notes(const Arguments& arguments, const Params& params) {
  std::vector<std::string> notes;
  for (const Upload& upload : list_uploads(arguments, params)) {
    notes.push_back(concatenate(upload.name, " is on the CPU, so each pass copies it and no CUDA graph can capture ",
                                "the call. Move it to ", name_of(arguments.q.device), " once."));
  }
  return notes;
}

void upload_cpu_values(const Arguments& arguments, Params& params, void* destination, void* stream) {
  const std::vector<Upload> uploads = list_uploads(arguments, params);
  if (uploads.empty()) return;
  if (is_capturing(stream)) {
    refuse(uploads.front().name, " is on the CPU, where a captured CUDA graph would not see its later values. Move it ",
           "to ", name_of(arguments.q.device), ".");
  }
  const std::string_view key_starts = key_sources(arguments).starts.name;
  const std::string_view key_lengths = key_sources(arguments).lengths.name;
  const bool same_starts = same(params.queries.starts, params.keys.starts);
  const bool same_lengths = same(params.queries.lengths, params.keys.lengths);
  std::vector<int64_t> values;
  for (const Upload& upload : uploads) {
    for (int64_t index = 0; index < upload.count; ++index) values.push_back(upload.source[index]);
    const int64_t* address = static_cast<const int64_t*>(destination) + upload.position;
    const Integers uploaded{.data = address, .wide = true};
    if (upload.name == "cu_seqlens_q") params.queries.starts = uploaded;
    if (upload.name == "lengths_q") params.queries.lengths = uploaded;
    if (upload.name == key_starts) params.keys.starts = uploaded;
    if (upload.name == key_lengths) params.keys.lengths = uploaded;
    if (upload.name == "seed") params.dropout.seed = address;
  }
  // A backend may know self-attention by these being one address.
  if (same_starts) params.keys.starts = params.queries.starts;
  if (same_lengths) params.keys.lengths = params.queries.lengths;
  copy_to_gpu(destination, values.data(), values.size() * sizeof(int64_t), stream);
}

std::vector<std::string> inspect_cpu_lengths(const Arguments& arguments, const Params& params) {
  check_cpu_lengths(arguments, params);
  return mistakes_in_starts(arguments, params, /*all=*/false);
}

std::vector<std::string> inspect_lengths(const Arguments& arguments, const Params& params, void* stream) {
  if (!params.ragged()) return {};
  if (!arguments.q.device.is_gpu() || !switch_of("CLEARHEAD_CHECK", false) || is_capturing(stream)) {
    return inspect_cpu_lengths(arguments, params);
  }
  const LengthSources queries = query_sources(arguments);
  const LengthSources keys = key_sources(arguments);
  Params read = params;
  const std::array copies{
      read_back(queries.starts, read.queries.starts, stream), read_back(queries.lengths, read.queries.lengths, stream),
      read_back(keys.starts, read.keys.starts, stream), read_back(keys.lengths, read.keys.lengths, stream)};
  check_lengths(queries, read.queries, params.batch);
  check_lengths(keys, read.keys, params.batch);
  if (params.paged()) check_table_on_gpu(read, stream);
  return mistakes_in_starts(arguments, read, /*all=*/true);
}

}  // namespace clearhead::detail::runtime
