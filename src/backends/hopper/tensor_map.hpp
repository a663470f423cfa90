// TMA descriptors that clip each sequence at its own length, with no descriptor for each sequence.
//
// The row dimension claims 2^30 rows, and a sequence is addressed so that it ends where that dimension does. Rows
// past its length then load as zeros and are never stored. Two more dimensions move the address back into place:
// one subtracts the 2^30 rows by wrapping modulo 2^64, and one adds the offset of the sequence's end.
// The idea comes from Triton's ragged TMA descriptors.
#pragma once

#include <cuda.h>

#include "core/sequence.hpp"

namespace clearhead::detail::hopper {

inline constexpr int kClaimedRows = 1 << 30;

struct RowsMap {
  CUtensorMap descriptor;
  int sequence_step;  // the batch and row strides, in units of the last dimension's
  int row_step;
};

/// A box is one panel of `box_rows` rows. An empty tensor may have no address, so it borrows `any_address`.
RowsMap make_rows_map(const char* name, const Params& params, const Side& side, const Rows& tensor, int dim,
                      int box_rows, void* any_address);

/// Whether TMA can load the bias: it has the inputs' type, and rows that are contiguous and aligned.
bool bias_has_map(const Params& params);

/// Over (key, query, head, sequence).
CUtensorMap make_bias_map(const Params& params, int box_queries);

}  // namespace clearhead::detail::hopper
