// Joins the attention of the same queries over several sets of keys, as the ring needs. For host and device.
#pragma once

#include "backends/launch.hpp"
#include "backends/reference/parts.hpp"
#include "core/remainder.hpp"
#include "core/score.hpp"

namespace clearhead::detail::reference {

/// Every row of `merged` is written, and one that no part covers has seen nothing. Columns are contiguous.
struct Merge {
  struct Part {
    ForwardTensors tensors;
    Span span = Span::both;
  };

  DType dtype = DType::bfloat16;
  Halves halves;
  Part merged;
  Part parts[kMostParts];
  int part_count = 0;
};

/// Thanks to the remainders, a long chain of merges rounds 16-bit outputs as if once.
template <DType kType>
struct MergeRows : Merge {
  using Real = RealOf<kType>;
  using Element = StoredAs<kType>;
  using Job = Halves::Job;
  using RemainderGroup = Stretch<std::uint8_t, kRemainderGroup>;
  static constexpr bool kHasRemainders = size_of(kType) == 2;
  static constexpr int kStretch = 8;

  int64_t count() const { return halves.jobs(kRemainderGroup); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const Job job = halves.job(index, kRemainderGroup);
    const int merged_row = halves.row_in(merged.span, job.row);
    if (merged_row < 0) return;

    Real max = -kInfinity<Real>;
    for_each_part(job, [&](const Part&, int, RowStatistics<Real> row) { max = greater(max, row.max); });
    const Real base = max == -kInfinity<Real> ? 0 : max;
    const auto log_of = [&](RowStatistics<Real> row) { return (row.max - base) + row.log_sum; };
    Real largest = -kInfinity<Real>;
    for_each_part(job, [&](const Part&, int, RowStatistics<Real> row) { largest = greater(largest, log_of(row)); });
    if (largest == -kInfinity<Real>) largest = 0;
    Real sum = 0;
    for_each_part(job, [&](const Part&, int, RowStatistics<Real> row) { sum += std::exp(log_of(row) - largest); });
    if (sum == 0) sum = 1;

    if (job.column == 0) {
      const Real log_sum = largest + std::log(sum);
      const int64_t at = row_index(merged, job, merged_row);
      static_cast<RowStatistics<Real>*>(merged.tensors.statistics)[at] = {max, log_sum};
      static_cast<Real*>(merged.tensors.lse)[at] = max + log_sum;
    }
    Real totals[kRemainderGroup]{};
    for_each_part(job, [&](const Part& part, int row, RowStatistics<Real> statistics) {
      add(part, job, row, std::exp(log_of(statistics) - largest) / sum, totals);
    });
    write(job, merged_row, totals);
  }

  CLEARHEAD_HOST_DEVICE int64_t row_index(const Part& part, Job job, int row) const {
    return (int64_t{job.sequence} * halves.heads + job.head) * halves.rows_of(part.span) + row;
  }

  template <class Visit>
  CLEARHEAD_HOST_DEVICE void for_each_part(Job job, Visit visit) const {
    for (int index = 0; index < part_count; ++index) {
      const Part& part = parts[index];
      const int row = halves.row_in(part.span, job.row);
      if (row < 0) continue;
      const int64_t at = row_index(part, job, row);
      RowStatistics<Real> statistics = static_cast<const RowStatistics<Real>*>(part.tensors.statistics)[at];
      // A row that saw only its sink has the statistics of an empty row. This gives it the sink as its maximum.
      if (statistics.max == -kInfinity<Real>) statistics.max = static_cast<const Real*>(part.tensors.lse)[at];
      visit(part, row, statistics);
    }
  }

  CLEARHEAD_HOST_DEVICE void add(const Part& part, Job job, int row, Real weight,
                                 Real (&totals)[kRemainderGroup]) const {
    const Element* from = part.tensors.out.at<Element>(job.sequence, job.head, row) + job.column;
    Stretch<Element, kStretch> rounded[kRemainderGroup / kStretch];
    for (int first = 0; first < kRemainderGroup; first += kStretch) {
      rounded[first / kStretch].load(from + first, halves.columns - job.column - first);
    }
    RemainderGroup remainders;
    if constexpr (kHasRemainders) {
      remainders.load(part.tensors.remainders.row(row_index(part, job, row)) + job.column, kRemainderGroup);
    }
    CLEARHEAD_UNROLL_ON_DEVICE
    for (int column = 0; column < kRemainderGroup; ++column) {
      Real value = load_float<Real>(rounded[column / kStretch].values, kType, column % kStretch);
      if constexpr (kHasRemainders) {
        value = unrounded(value, remainders.values[Remainders::place(column)], dropped_bits(kType));
      }
      totals[column] += weight * value;
    }
  }

  CLEARHEAD_HOST_DEVICE void write(Job job, int row, const Real (&totals)[kRemainderGroup]) const {
    const int columns = halves.columns - job.column;
    Stretch<Element, kStretch> rounded[kRemainderGroup / kStretch];
    RemainderGroup remainders;
    CLEARHEAD_UNROLL_ON_DEVICE
    for (int column = 0; column < kRemainderGroup; ++column) {
      const Real exact = column < columns ? totals[column] : 0;
      store_float(rounded[column / kStretch].values, kType, column % kStretch, exact);
      if constexpr (kHasRemainders) {
        remainders.values[Remainders::place(column)] =
            remainder_of(exact, rounded_to(kType, exact), dropped_bits(kType));
      }
    }
    Element* to = merged.tensors.out.at<Element>(job.sequence, job.head, row) + job.column;
    for (int first = 0; first < kRemainderGroup; first += kStretch) {
      rounded[first / kStretch].store(to + first, columns - first);
    }
    if constexpr (kHasRemainders) {
      remainders.store(merged.tensors.remainders.row(row_index(merged, job, row)) + job.column, kRemainderGroup);
    }
  }
};

void merge(const Merge& merge, const Launch& launch);

// Defined only in builds with CUDA.
void merge_on_gpu(const Merge& merge, const Launch& launch);

}  // namespace clearhead::detail::reference
