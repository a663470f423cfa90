#include "backends/gpu/divisor.hpp"
#include "backends/gpu/launch.hpp"
#include "backends/gpu/line_place.cuh"
#include "backends/gpu/masked_work.hpp"
#include "backends/gpu/unused_rows.cuh"
#include "backends/gpu/warp.cuh"
#include "backends/mma/instructions.cuh"

namespace clearhead::detail::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStarts = 64;
static_assert(kWarps == kWarpSize, "a lane reads the result of each warp");

/// Opening and closing an item take about as long as this many steps.
constexpr int kItemSteps = 2;

/// A tile is split into pieces of at least this part of a block's time, and of at least this many steps.
constexpr int kPiecesPerBlock = 4;
constexpr int kShortestPiece = 8;

/// It may get more pieces, so that they divide its heads.
CLEARHEAD_HOST_DEVICE int most_pieces(int usual) {
  return usual + usual / 2;
}

/// An item starts at least this many times its own length before the end, since moving it delays others.
constexpr float kMargin = 1.3F;

/// Under a band, each tile's line ends this many tiles after that of the one before, at most.
constexpr int kBandSlope = 8;

/// Long items that move ahead help only if enough short ones come after them. So all items of the ending go longest
/// first. It lasts as long as so many of the longest item, but at most this share of the time.
struct Ending {
  float items;
  float share = 0.75F;
};

/// The ending parts tiles from their neighbours. Tiles of keys then pass their queries' sums through memory.
constexpr Ending kEndingOfQueries{4};
constexpr Ending kEndingOfKeys{2};

struct Job {
  Params params;
  TileLines lines;
  MaskedWork work;
  Divisor numbers;
  Divisor sharing_heads;
  Ending ending = work.over_keys ? kEndingOfKeys : kEndingOfQueries;
};

/// Whether a tile that starts after the one before also reaches each tile across later than that does.
/// MaskedEntry::chain holds this until the items are placed.
enum Succession : std::uint8_t { kNever, kUnlessHeadByHead, kAlways };

/// The attention kernel waits for this one block. So each warp keeps to a share of consecutive entries, and meets the
/// others only a few times.
class Orderer {
 public:
  struct Shared {
    int64_t costs[kWarps];
    int64_t costs_in_band[kWarps];
    int longest[kWarps];                  // the greatest cost
    int chains[kWarps];                   // the last entry that begins one
    int next_place[kStarts][kWarps + 1];  // padded, since warps read it both ways
    int items[kStarts];
    int slots;
    int trailing_start;  // of the first item of a unit that does not lead
    int trailing_place;
  };

  __device__ Orderer(const Job& job, Shared& shared)
      : job_(job), params_(job.params), lines_(job.lines), work_(job.work), shared_(shared) {}

  __device__ void run() {
    for (int start = lane_; start < kStarts; start += kWarpSize) shared_.next_place[start][warp_] = 0;
    if (threadIdx.x == 0) shared_.slots = 0;
    if (threadIdx.x == 0) shared_.trailing_start = shared_.trailing_place = kMaxWorkItems;
    count_ = block_checks_lengths(params_) ? work_.units * lines_.numbers.count : 0;
    const int share = ceil_div(count_, kThreads) * kWarpSize;
    own_ = {warp_ * share, lesser((warp_ + 1) * share, count_)};
    locate_entries();
    mma::await_previous_kernel();  // the next kernel starts only then, and may read the tiles at once

    describe_entries();
    __syncthreads();
    const int64_t total = sum_over_warp(shared_.costs[lane_]);
    head_by_head_ = 5 * sum_over_warp(shared_.costs_in_band[lane_]) > 4 * total;
    time_ = __fdividef(static_cast<float>(total), work_.blocks);
    piece_ = static_cast<int>(greater<int64_t>(total / (kPiecesPerBlock * work_.blocks) + 1, kShortestPiece));
    choose_starts();
    __syncthreads();
    if (work_.in_order) keep_order();
    count_starts();
    const int items = find_first_places() * (work_.over_keys ? 1 : work_.unit_heads);
    place_items();
    __syncthreads();
    if (threadIdx.x != 0) return;
    const bool leads =
        shared_.trailing_start < kStarts && total / kStarts * shared_.trailing_start >= work_.leading_steps;
    *work_.counter = {{items, 0, leads ? shared_.trailing_place : 0}, shared_.slots};
  }

 private:
  __device__ static int64_t sum_over_warp(int64_t own) {
    constexpr int kLowBits = 26;  // so that 32 low parts fit a word
    return (int64_t{__reduce_add_sync(kWholeWarp, static_cast<int>(own >> kLowBits))} << kLowBits) +
           __reduce_add_sync(kWholeWarp, static_cast<int>(own & ((1 << kLowBits) - 1)));
  }

  template <class Value>
  __device__ Value sum_up_to_lane(Value sum) const {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Value earlier = __shfl_up_sync(kWholeWarp, sum, distance);
      if (lane_ >= distance) sum += earlier;
    }
    return sum;
  }

  __device__ static void keep_least(int& least, int own) {
    own = __reduce_min_sync(kWholeWarp, own);
    if (lane_index() == 0) atomicMin(&least, own);
  }

  __device__ int unit_of(int entry) const {
    return job_.numbers.quotient(entry);
  }

  __device__ const LineSummary* summary_of(int entry, int member) const {
    const int line_head = job_.sharing_heads.quotient(unit_of(entry) * work_.unit_heads + member);
    return lines_.summaries + int64_t{line_head} * lines_.numbers.count + job_.numbers.rest(entry);
  }

  __device__ int items_of(const MaskedEntry& entry) const {
    if (entry.sequence < 0) return 0;
    if (work_.most_slots == 0 || entry.steps < 2 * piece_) return 1;
    const int usual = entry.steps / piece_;
    for (int count = usual; count <= lesser(most_pieces(usual), work_.unit_heads); ++count) {
      if (splits_by_heads(count)) return count;
    }
    return usual;
  }

  __device__ int heads_in_a_row() const {
    return head_by_head_ ? 1 : lesser(lines_.sharing_heads, work_.unit_heads);
  }

  /// Such pieces all start at the last queries, and so share the cache with those of the neighbouring tiles.
  __device__ bool splits_by_heads(int count) const {
    return heads_in_a_row() == work_.unit_heads && work_.unit_heads % count == 0;
  }

  __device__ int cost_of(const MaskedEntry& entry) const {
    return entry.sequence < 0 ? 0 : entry.steps + kItemSteps * (work_.over_keys ? 1 : work_.unit_heads);
  }

  /// Calls visit(index, entry) from the whole warp. Lanes past the last entry get an unused one.
  template <class Visit>
  __device__ void for_own_entries(Visit visit) const {
#pragma unroll 1
    for (int index = own_.begin + lane_; index - lane_ < own_.end; index += kWarpSize) {
      visit(index, index < count_ ? work_.entries[index] : MaskedEntry{-1});
    }
  }

  /// This needs only the lengths, so it runs while the tiles are classified.
  __device__ void locate_entries() const {
#pragma unroll 1
    for (int index = own_.begin + lane_; index < own_.end; index += kWarpSize) {
      const LinePlace place = place_of_line(params_, lines_.numbers, work_.over_keys, job_.numbers.rest(index),
                                            [](int count, auto holds) { return last_index_where(count, holds); });
      work_.entries[index] = {place.used ? place.index : -1, place.tile};
    }
  }

  __device__ Succession succession_of(const LineSummary& before, const LineSummary& own) const {
    const bool unbroken = before.count == before.span().size() && own.count == own.span().size();
    if (!unbroken || before.end > own.end || lines_.sharing_heads < work_.unit_heads) return kNever;
    return before.end < own.end ? kAlways : kUnlessHeadByHead;  // there a shorter line would overtake
  }

  __device__ void describe_entries() const {
    const int run = lesser(lines_.sharing_heads, work_.unit_heads);
    int64_t cost = 0;
    int64_t in_band = 0;
    int longest = 0;
    for_own_entries([&](int index, MaskedEntry entry) {
      if (entry.sequence < 0) return;
      const LineSummary* first = summary_of(index, 0);
      const bool has_predecessor = work_.over_keys && entry.tile > 0;
      const LineSummary own = *first;
      const LineSummary before = first[has_predecessor ? -1 : 0];
      entry.steps = run * own.count;
#pragma unroll 1
      for (int member = run; member < work_.unit_heads; member += run) {
        entry.steps += run * summary_of(index, member)->count;
      }
      entry.chain = has_predecessor ? succession_of(before, own) : kNever;
      work_.entries[index] = entry;
      cost += cost_of(entry);
      longest = greater(longest, cost_of(entry));
      const int rise = own.end - before.end;
      if (work_.unit_heads > 1 && rise > 0 && rise <= kBandSlope) in_band += cost_of(entry);
    });
    shared_.longest[warp_] = __reduce_max_sync(kWholeWarp, longest);
    shared_.costs[warp_] = sum_over_warp(cost);
    shared_.costs_in_band[warp_] = sum_over_warp(in_band);
  }

  /// Lengths are rounded up to a power of two. So a unit's neighbouring tiles move together, and still share the cache.
  __device__ float latest_start(const MaskedEntry& entry) const {
    const int items = work_.over_keys ? greater(items_of(entry), 1) : work_.unit_heads;
    return time_ - kMargin * time_ * exp2f(ceilf(__log2f(__fdividef(cost_of(entry), items * time_))));
  }

  __device__ void choose_starts() const {
    auto before = static_cast<float>(sum_over_warp(lane_ < warp_ ? shared_.costs[lane_] : 0));
    const int greatest_cost = __reduce_max_sync(kWholeWarp, shared_.longest[lane_]);
    const float longest = __fdividef(greatest_cost, work_.over_keys ? 1 : work_.unit_heads);
    const float ending = time_ - fminf(job_.ending.items * longest, job_.ending.share * time_);
    for_own_entries([&](int index, const MaskedEntry& entry) {
      const auto cost = static_cast<float>(cost_of(entry));
      const float through = sum_up_to_lane(cost);
      const float natural = __fdividef(before + (through - cost), work_.blocks);
      const bool in_ending = natural > ending && unit_of(index) >= work_.leading_units;
      const float wanted = fminf(in_ending ? time_ : natural, latest_start(entry));
      const auto start = static_cast<int>(__fdividef(wanted, time_) * kStarts);
      if (index < count_) work_.starts[index] = lesser(greater(start, 0), kStarts - 1);
      before += __shfl_sync(kWholeWarp, through, kWarpSize - 1);
    });
  }

  /// No tile starts after a later one of its sequence. A warp goes back through a unit.
  __device__ void keep_order() const {
    const int numbers = lines_.numbers.count;
    for (int first = threadIdx.x / kWarpSize * numbers; first < count_; first += kWarps * numbers) {
      int later_sequence = -1;
      int later_start = 0;
      for (int number = numbers - 1 - lane_index(); number + lane_index() >= 0; number -= kWarpSize) {
        const int sequence = number >= 0 ? work_.entries[first + number].sequence : -1;
        int start = number >= 0 ? work_.starts[first + number] : 0;
        if (sequence == later_sequence) start = lesser(start, later_start);
        for (int distance = 1; distance < kWarpSize; distance *= 2) {
          const int other = __shfl_up_sync(kWholeWarp, start, distance);
          if (__shfl_up_sync(kWholeWarp, sequence, distance) == sequence) start = lesser(start, other);
        }
        if (number >= 0) work_.starts[first + number] = start;
        later_sequence = __shfl_sync(kWholeWarp, sequence, kWarpSize - 1);
        later_start = __shfl_sync(kWholeWarp, start, kWarpSize - 1);
      }
    }
    __syncthreads();
  }

  /// The first of the tiles up to this one that each follow the one before, or `open` if that is in no lane.
  __device__ int chain_of(int index, const MaskedEntry& entry, int open) const {
    if (!work_.over_keys) return index;
    const bool follows =
        entry.chain >= (head_by_head_ ? kAlways : kUnlessHeadByHead) && work_.starts[index - 1] <= work_.starts[index];
    const uint32_t begun = __ballot_sync(kWholeWarp, !follows) << (kWarpSize - 1 - lane_);
    return begun != 0 ? index - __clz(begun) : open;
  }

  /// The whole warp takes places for its items, in the order of the lanes.
  __device__ int take_places(int start, int items) const {
    const uint32_t peers = __match_any_sync(kWholeWarp, start);
    const uint32_t earlier = peers & ((1U << lane_) - 1);
    int place = shared_.next_place[start][warp_];
#pragma unroll 1
    for (int bit = 0; __any_sync(kWholeWarp, items >> bit != 0); ++bit) {
      place += __popc(earlier & __ballot_sync(kWholeWarp, items >> bit & 1)) << bit;
    }
    __syncwarp();
    if (peers >> lane_ == 1) shared_.next_place[start][warp_] = place + items;
    __syncwarp();
    return place;
  }

  /// This and the next two are a stable counting sort by start.
  __device__ void count_starts() const {
    int open_chain = 0;
    for_own_entries([&](int index, const MaskedEntry& entry) {
      take_places(index < count_ ? work_.starts[index] : 0, items_of(entry));
      open_chain = __shfl_sync(kWholeWarp, chain_of(index, entry, open_chain), kWarpSize - 1);
    });
    shared_.chains[warp_] = open_chain;
    __syncthreads();
  }

  /// Returns the number of all places.
  __device__ int find_first_places() const {
#pragma unroll 1
    for (int start = warp_; start < kStarts; start += kWarps) {
      const int own = shared_.next_place[start][lane_];
      const int through = sum_up_to_lane(own);
      shared_.next_place[start][lane_] = through - own;
      if (lane_ == kWarps - 1) shared_.items[start] = through;
    }
    __syncthreads();
    int before = 0;
#pragma unroll 1
    for (int start = lane_; start < kStarts; start += kWarpSize) {
      const int through = sum_up_to_lane(shared_.items[start]);
      shared_.next_place[start][warp_] += before + through - shared_.items[start];
      before += __shfl_sync(kWholeWarp, through, kWarpSize - 1);
    }
    __syncwarp();
    return before;
  }

  __device__ void place_items() const {
    int open_chain = __reduce_max_sync(kWholeWarp, lane_ < warp_ ? shared_.chains[lane_] : 0);
    int trailing_start = kMaxWorkItems;
    int trailing_place = kMaxWorkItems;
    for_own_entries([&](int index, const MaskedEntry& entry) {
      const int items = items_of(entry);
      const int start = index < count_ ? work_.starts[index] : 0;
      const int place = take_places(start, items);
      const int chain = chain_of(index, entry, open_chain);
      open_chain = __shfl_sync(kWholeWarp, chain, kWarpSize - 1);
      if (items == 0) return;
      work_.entries[index].chain = entry.tile - (index - chain);
      const MaskedItem item{entry.sequence, unit_of(index), entry.tile, -1, {0, entry.steps}, heads_in_a_row()};
      work_.items[place] = item;
      if (items > 1) split(item, work_.items + place, items);
      if (work_.leading_units == 0 || item.head < work_.leading_units) return;
      trailing_start = lesser(trailing_start, start);
      trailing_place = lesser(trailing_place, place);
    });
    keep_least(shared_.trailing_start, trailing_start);
    keep_least(shared_.trailing_place, trailing_place);
  }

  __device__ void split(const MaskedItem& whole, MaskedItem* pieces, int count) const {
    const int first_slot = atomicAdd(&shared_.slots, count);
    const int length = whole.steps.end / count;
    const int longer = whole.steps.end % count;
    const int run = splits_by_heads(count) ? whole.run / count : whole.run;
#pragma unroll 1
    for (int n = 0, step = 0; n < count; ++n) {
      const Range steps{step, step + length + (n < longer ? 1 : 0)};
      pieces[n] = {whole.sequence, whole.head, whole.tile, first_slot + n, steps, run};
      work_.splits[first_slot + n] = {whole.sequence, whole.head, whole.tile, n == 0 ? count : 0};
      step = steps.end;
    }
  }

  const Job& job_;
  const Params& params_;
  const TileLines& lines_;
  const MaskedWork& work_;
  Shared& shared_;
  const int warp_ = thread_index() / kWarpSize;
  const int lane_ = lane_index();
  int count_;          // of entries
  Range own_;          // the warp's entries
  float time_;         // in steps, if all blocks had the same
  int piece_;          // the fewest steps of a piece
  bool head_by_head_;  // nearly all of the work lies in a band
};

__global__ void __launch_bounds__(kThreads, 1) order(const __grid_constant__ Job job) {
  __shared__ Orderer::Shared shared;
  Orderer(job, shared).run();
}

}  // namespace

MaskedWork place_masked_work(const Params& params, const MaskTiles& tiles, MaskedWork work, bool splits,
                             WorkspaceCursor& workspace) {
  if (!params.masked()) return {};
  work.units = params.queries.heads / work.unit_heads;
  const int64_t entries = int64_t{work.units} * tiles.lines(work.over_keys).numbers.count;
  const int64_t most_steps = int64_t{work.unit_heads} * tiles.lines(!work.over_keys).numbers.tiles;
  if (splits && most_steps >= 2 * kShortestPiece) {
    work.most_slots = static_cast<int>(lesser<int64_t>(
        kPiecesPerBlock * work.blocks, lesser<int64_t>(entries, kMaxRows) * (most_steps / kShortestPiece)));
    if (work.unit_heads > 1) work.most_slots = most_pieces(work.most_slots);
  }
  work.most_items = entries * (work.over_keys ? 1 : work.unit_heads) + work.most_slots;
  work.counter = workspace.take<MaskedCounter>(1);
  work.items = workspace.take<MaskedItem>(entries + work.most_slots);
  work.entries = workspace.take<MaskedEntry>(entries);
  work.starts = workspace.take<std::uint8_t>(entries);
  work.splits = workspace.take<SplitTile>(work.most_slots);
  return work;
}

void order_masked_work(const Params& params, const MaskTiles& tiles, const MaskedWork& work, const Launch& launch) {
  if (!params.masked()) return;
  const TileLines& lines = tiles.lines(work.over_keys);
  Job job{params, lines, work, Divisor(greater(lines.numbers.count, 1)), Divisor(greater(lines.sharing_heads, 1))};
  launch_kernel(reinterpret_cast<const void*>(order), {1, kThreads, 0, /*early=*/true}, job, launch,
                "ordering the work under the mask");
}

}  // namespace clearhead::detail::gpu
