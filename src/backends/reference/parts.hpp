// The partial results of ring attention, each of which covers a rank's rows or half of them. For host and device.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/elements.hpp"
#include "core/params.hpp"

#ifdef __CUDA_ARCH__
#define CLEARHEAD_UNROLL_ON_DEVICE _Pragma("unroll")
#else
#define CLEARHEAD_UNROLL_ON_DEVICE
#endif

namespace clearhead::detail::reference {

/// The most that one kernel joins.
inline constexpr int kMostParts = 16;

/// Which of its two chunks of each sequence a rank's tensor holds.
enum class Span : std::uint8_t { front, back, both };

/// The sizes of a tensor that holds both, and where its rows lie in the halves.
struct Halves {
  int batch = 0;
  int heads = 0;
  int rows = 0;
  int columns = 0;
  const int64_t* places = nullptr;  // [rows]: among the front's rows and then the back's; null if that is their order

  struct Job {
    int sequence;
    int head;
    int row;
    int column;
  };

  /// A job takes `width` columns of a row.
  int64_t jobs(int width) const { return int64_t{batch} * heads * rows * ceil_div(columns, width); }

  CLEARHEAD_HOST_DEVICE Job job(int64_t index, int width) const {
    const int groups = ceil_div(columns, width);
    const int64_t line = index / groups;
    const int64_t token = line / heads;
    return {static_cast<int>(token / rows), static_cast<int>(line % heads), static_cast<int>(token % rows),
            static_cast<int>(index % groups) * width};
  }

  CLEARHEAD_HOST_DEVICE int rows_of(Span span) const { return span == Span::both ? rows : rows / 2; }

  /// Negative if the span lacks that row.
  CLEARHEAD_HOST_DEVICE int row_in(Span span, int row) const {
    if (span == Span::both) return row;
    const int place = places == nullptr ? row : static_cast<int>(places[row]);
    const int in_half = span == Span::front ? place : place - rows / 2;
    return in_half < rows / 2 ? in_half : -1;
  }
};

template <DType kType>
using RealOf = std::conditional_t<kType == DType::float64, double, float>;

template <DType kType>
using StoredAs = std::conditional_t<size_of(kType) == 2, std::uint16_t, RealOf<kType>>;

/// Consecutive elements, which a GPU moves 16 bytes at a time where it can. Those past `count` read as 0.
template <class Element, int kCount = 8>
struct Stretch {
  Element values[kCount]{};

  CLEARHEAD_HOST_DEVICE void load(const Element* from, int count) {
    if (is_whole(from, count)) {
      Words words;
      copy(&words, from);
      std::memcpy(values, &words, sizeof(Words));
      return;
    }
    for (int index = 0; index < kCount; ++index) values[index] = index < count ? from[index] : Element{};
  }

  CLEARHEAD_HOST_DEVICE void store(Element* to, int count) const {
    if (is_whole(to, count)) {
      Words words;
      std::memcpy(&words, values, sizeof(Words));
      return copy(to, &words);
    }
    for (int index = 0; index < kCount; ++index) {
      if (index < count) to[index] = values[index];
    }
  }

 private:
  struct alignas(16) Words {
    uint32_t words[kCount * sizeof(Element) / sizeof(uint32_t)];
  };

  CLEARHEAD_HOST_DEVICE static bool is_whole(const Element* at, int count) {
    return count >= kCount && reinterpret_cast<std::uintptr_t>(at) % alignof(Words) == 0;
  }

  CLEARHEAD_HOST_DEVICE static void copy(void* to, const void* from) {
#ifdef __CUDA_ARCH__
    *static_cast<Words*>(to) = *static_cast<const Words*>(from);
#else
    std::memcpy(to, from, sizeof(Words));
#endif
  }
};

template <template <DType> class Step, class Work, class Run>
void run_in_dtype(const Work& work, Run run) {
  switch (work.dtype) {
    case DType::float16:
      return run(Step<DType::float16>{work});
    case DType::bfloat16:
      return run(Step<DType::bfloat16>{work});
    case DType::float32:
      return run(Step<DType::float32>{work});
    default:
      return run(Step<DType::float64>{work});
  }
}

}  // namespace clearhead::detail::reference
