#include "core/lengths.hpp"

#include "core/paging.hpp"
#include "core/sequence.hpp"
#include "core/text.hpp"

namespace clearhead::detail {
namespace {

LengthSource source(std::string_view name, const OptionalView& tensor) {
  return {name, tensor ? &*tensor : nullptr};
}

[[noreturn]] void refuse_length(const LengthSources& sources, const Side& side, int index) {
  const int64_t slots = side.starts.data == nullptr ? side.rows : side.starts[index + 1] - side.starts[index];
  refuse(sources.lengths.name, "[", index, "] is ", side.lengths[index], ", but that sequence has room for ", slots,
         " tokens in ", sources.input, ". Use a length from 0 to ", slots, ".");
}

void check_cpu_side(const LengthSources& sources, Side side, int batch) {
  if (!sources.starts.on_cpu()) side.starts = {};
  if (!sources.lengths.on_cpu()) side.lengths = {};
  check_lengths(sources, side, batch);
}

}  // namespace

LengthSources query_sources(const Arguments& arguments) {
  return {"q", source("cu_seqlens_q", arguments.cu_seqlens_q), source("lengths_q", arguments.lengths_q)};
}

LengthSources key_sources(const Arguments& arguments) {
  LengthSources sources = query_sources(arguments);
  sources.input = "k";
  if (arguments.page_table) sources = {"its row of page_table", {}, {}};
  if (arguments.cu_seqlens_kv) sources.starts = source("cu_seqlens_kv", arguments.cu_seqlens_kv);
  if (arguments.lengths_kv) sources.lengths = source("lengths_kv", arguments.lengths_kv);
  return sources;
}

void check_lengths(const LengthSources& sources, const Side& side, int batch) {
  if (side.starts.data == nullptr && side.lengths.data == nullptr) return;
  const std::string_view starts = sources.starts.name;
  // Ahead of the loop, which an empty batch skips.
  if (side.starts.data != nullptr && side.starts[0] != 0) {
    refuse(starts, "[0] is ", side.starts[0], ". Start it at 0: it holds running totals, not lengths.");
  }
  for (int index = 0; index < batch; ++index) {
    switch (length_fault(side, index)) {
      case LengthFault::starts_decrease:
        refuse(starts, "[", index + 1, "] is ", side.starts[index + 1], ", less than the ", side.starts[index],
               " before it. Give running totals of the lengths, which never decrease.");
      case LengthFault::start_past_end:
        refuse(starts, "[", index + 1, "] is ", side.starts[index + 1], ", but ", sources.input, " has only ",
               side.rows, " tokens. Keep every entry within them",
               sources.input == "k" && starts == "cu_seqlens_q" ? ", or pass cu_seqlens_kv." : ".");
      case LengthFault::bad_length:
        refuse_length(sources, side, index);
      default:
        break;
    }
  }
}

void check_cpu_lengths(const Arguments& arguments, const Params& params) {
  check_cpu_side(query_sources(arguments), params.queries, params.batch);
  check_cpu_side(key_sources(arguments), params.keys, params.batch);
  if (params.paged() && !arguments.q.device.is_gpu()) check_page_entries(params);
}

}  // namespace clearhead::detail
