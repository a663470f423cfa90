// Which arguments give each side its lengths, and what to say when their values are invalid.
#pragma once

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail {

struct LengthSource {
  std::string_view name;
  const TensorView* tensor = nullptr;

  bool on_cpu() const { return tensor != nullptr && !tensor->device.is_gpu(); }
  bool on_gpu() const { return tensor != nullptr && tensor->device.is_gpu(); }
};

struct LengthSources {
  std::string_view input;  // what holds the tokens: "q", "k" or a row of the page table
  LengthSource starts;
  LengthSource lengths;
};

LengthSources query_sources(const Arguments& arguments);

/// The keys share the queries' arguments where they have none of their own.
LengthSources key_sources(const Arguments& arguments);

/// Throws std::invalid_argument, naming the first bad entry. `side` must point to host memory.
void check_lengths(const LengthSources& sources, const Side& side, int batch);

/// Checks whichever lengths are on the CPU, and the page table if that is.
void check_cpu_lengths(const Arguments& arguments, const Params& params);

}  // namespace clearhead::detail
