// Lowers a function on the host to lists of whole and cut tiles, for the C++ interface.
#pragma once

#include <functional>
#include <vector>

#include "core/params.hpp"

namespace clearhead::detail::masks {

using Predicate = std::function<bool(int64_t sequence, int64_t head, int64_t query, int64_t key)>;

/// As in MaskLists.
struct TileLists {
  int64_t lists = 0;  // for each sequence and head
  int64_t entries = 1;
  std::vector<int> blocks;
  std::vector<int> cuts;
  std::vector<uint64_t> patterns;  // equal ones only once
};

/// Throws std::invalid_argument for sizes that no call has.
TileLists lower(const Predicate& sees, int64_t batch, int64_t heads, int64_t queries, int64_t keys);

}  // namespace clearhead::detail::masks
