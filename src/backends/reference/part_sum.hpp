// Adds up the gradients that the ring's pieces give one tensor. For host and device.
#pragma once

#include "backends/launch.hpp"
#include "backends/reference/parts.hpp"

namespace clearhead::detail::reference {

/// Every row of `total` is written, and it may be one of the parts. Columns are contiguous.
struct PartSum {
  struct Part {
    Rows rows;
    Span span = Span::both;
    bool unrounded = false;  // in float32, though `dtype` has 16 bits
  };

  DType dtype = DType::bfloat16;
  Halves halves;
  Part total;
  Part parts[kMostParts];
  int part_count = 0;
};

template <DType kType>
struct SumRows : PartSum {
  using Real = RealOf<kType>;
  using Element = StoredAs<kType>;
  static constexpr int kWidth = 8;

  int64_t count() const { return halves.jobs(kWidth); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const Halves::Job job = halves.job(index, kWidth);
    const int columns = halves.columns - job.column;
    Stretch<Real, kWidth> sums;
    for (int number = 0; number < part_count; ++number) {
      const Part& part = parts[number];
      const int row = halves.row_in(part.span, job.row);
      if (row < 0) continue;
      if (part.unrounded) {
        Stretch<Real, kWidth> terms;
        terms.load(part.rows.at<Real>(job.sequence, job.head, row) + job.column, columns);
        for (int column = 0; column < kWidth; ++column) sums.values[column] += terms.values[column];
      } else {
        Stretch<Element, kWidth> terms;
        terms.load(part.rows.at<Element>(job.sequence, job.head, row) + job.column, columns);
        for (int column = 0; column < kWidth; ++column) {
          sums.values[column] += load_float<Real>(terms.values, kType, column);
        }
      }
    }
    if (total.unrounded) return sums.store(total.rows.at<Real>(job.sequence, job.head, job.row) + job.column, columns);
    Stretch<Element, kWidth> rounded;
    for (int column = 0; column < kWidth; ++column) store_float(rounded.values, kType, column, sums.values[column]);
    rounded.store(total.rows.at<Element>(job.sequence, job.head, job.row) + job.column, columns);
  }
};

void sum_parts(const PartSum& sum, const Launch& launch);

// Defined only in builds with CUDA.
void sum_parts_on_gpu(const PartSum& sum, const Launch& launch);

}  // namespace clearhead::detail::reference
