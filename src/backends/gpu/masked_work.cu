#include <cub/block/block_scan.cuh>

#include "backends/gpu/launch.hpp"
#include "backends/gpu/masked_work.hpp"
#include "backends/gpu/unused_rows.cuh"
#include "backends/gpu/warp.cuh"
#include "backends/mma/instructions.cuh"

namespace clearhead::detail::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kStarts = 64;

/// Opening and closing an item take about as long as this many steps.
constexpr int kItemSteps = 2;

/// A tile is split into pieces of at least this part of a block's time, and of at least this many steps.
constexpr int kPiecesPerBlock = 4;
constexpr int kShortestPiece = 8;

/// An item starts at least this many times its own length before the end, since moving it delays others.
constexpr float kMargin = 1.3F;

/// Under a band, each tile's line ends this many tiles after that of the one before, at most.
constexpr int kBandSlope = 8;

struct Job {
  Params params;
  TileLines lines;
  MaskedWork work;
};

class Orderer {
 public:
  template <class Value>
  using Scan = cub::BlockScan<Value, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    Scan<int64_t>::TempStorage costs;
    Scan<int>::TempStorage chains;
    unsigned long long total;
    unsigned long long in_band;
    int next_place[kStarts];
    int by_warp[kWarps][kStarts];
    int slots;
    int trailing_start;  // of the first item of a unit that does not lead
    int trailing_place;
  };

  __device__ Orderer(const Job& job, Shared& shared)
      : params_(job.params), lines_(job.lines), work_(job.work), shared_(shared) {}

  __device__ void run() {
    if (threadIdx.x < kStarts) shared_.next_place[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared_.total = shared_.in_band = shared_.slots = 0;
    if (threadIdx.x == 0) shared_.trailing_start = shared_.trailing_place = kMaxWorkItems;
    mma::await_previous_kernel();  // the next kernel starts only then, and may read the tiles at once
    count_ = block_checks_lengths(params_) ? work_.units * lines_.numbers.count : 0;

    describe_entries();
    __syncthreads();
    const auto total = static_cast<int64_t>(shared_.total);
    time_ = static_cast<float>(total) / work_.blocks;
    piece_ = static_cast<int>(greater<int64_t>(total / (kPiecesPerBlock * work_.blocks) + 1, kShortestPiece));
    choose_starts();
    __syncthreads();
    if (work_.in_order) keep_order();
    count_starts();
    place_items();
    const int items = shared_.next_place[kStarts - 1] * (work_.over_keys ? 1 : work_.unit_heads);
    const bool leads =
        shared_.trailing_start < kStarts && total / kStarts * shared_.trailing_start >= work_.leading_steps;
    if (threadIdx.x == 0)
      *work_.counter = {{items, 0, leads ? shared_.trailing_place : 0}, shared_.slots, head_by_head()};
  }

 private:
  __device__ bool head_by_head() const { return 5 * shared_.in_band > 4 * shared_.total; }

  __device__ int unit_of(int entry) const { return entry / lines_.numbers.count; }

  __device__ const LineSummary& summary_of(int entry, int member) const {
    return *lines_.at(entry % lines_.numbers.count, unit_of(entry) * work_.unit_heads + member).summary;
  }

  __device__ int items_of(const MaskedEntry& entry) const {
    if (entry.sequence < 0) return 0;
    return work_.most_slots != 0 && entry.steps >= 2 * piece_ ? entry.steps / piece_ : 1;
  }

  __device__ int cost_of(const MaskedEntry& entry) const {
    return entry.sequence < 0 ? 0 : entry.steps + kItemSteps * (work_.over_keys ? 1 : work_.unit_heads);
  }

  __device__ MaskedEntry entry_at(int index) const { return index < count_ ? work_.entries[index] : MaskedEntry{-1}; }

  __device__ void describe_entries() const {
    const Side& side = work_.over_keys ? params_.keys : params_.queries;
    const int run = lesser(lines_.sharing_heads, work_.unit_heads);
    int64_t cost = 0;
    int64_t in_band = 0;
    for (int index = threadIdx.x; index < count_; index += kThreads) {
      MaskedEntry entry{};
      for (int member = 0; member < work_.unit_heads; member += run)
        entry.steps += run * summary_of(index, member).count;
      const int number = index % lines_.numbers.count;
      entry.sequence = lines_.numbers.sequence_with(number, params_, side);
      const Extent extent = extent_of(side, entry.sequence);
      entry.tile = number - lines_.numbers.first_of(entry.sequence, extent.start);
      if (entry.tile >= ceil_div(extent.length, lines_.numbers.rows())) entry.sequence = -1;
      work_.entries[index] = entry;
      cost += cost_of(entry);
      if (work_.over_keys && work_.unit_heads > 1 && entry.tile > 0) {
        const int rise = summary_of(index, 0).end - summary_of(index - 1, 0).end;
        if (rise > 0 && rise <= kBandSlope) in_band += cost_of(entry);
      }
    }
    add_up(shared_.total, cost);
    add_up(shared_.in_band, in_band);
  }

  __device__ static void add_up(unsigned long long& total, int64_t own) {
    own = reduce_lanes<1, kWarpSize>(own, [](int64_t a, int64_t b) { return a + b; });
    if (lane_index() == 0) atomicAdd(&total, static_cast<unsigned long long>(own));
  }

  __device__ static void keep_least(int& least, int own) {
    own = __reduce_min_sync(kWholeWarp, own);
    if (lane_index() == 0) atomicMin(&least, own);
  }

  /// Lengths are rounded up to a power of two. So a unit's neighbouring tiles move together, and still share the cache.
  __device__ float latest_start(const MaskedEntry& entry) const {
    const int items = work_.over_keys ? greater(items_of(entry), 1) : work_.unit_heads;
    return time_ - kMargin * time_ * exp2f(ceilf(__log2f(__fdividef(cost_of(entry), items * time_))));
  }

  __device__ void choose_starts() const {
    int64_t before = 0;
    for (int index = threadIdx.x; index - thread_index() < count_; index += kThreads) {
      const MaskedEntry entry = entry_at(index);
      int64_t earlier;
      int64_t round;
      Scan<int64_t>(shared_.costs).ExclusiveSum(cost_of(entry), earlier, round);
      const float natural = __fdividef(static_cast<float>(before + earlier), work_.blocks);
      const auto start = static_cast<int>(__fdividef(fminf(natural, latest_start(entry)), time_) * kStarts);
      if (index < count_) work_.starts[index] = lesser(greater(start, 0), kStarts - 1);
      before += round;
      __syncthreads();
    }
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

  __device__ void count_starts() const {
    for (int index = threadIdx.x; index < count_; index += kThreads) {
      atomicAdd(&shared_.next_place[work_.starts[index]], items_of(work_.entries[index]));
    }
    __syncthreads();
    int before = 0;
    for (int start = 0; threadIdx.x < kStarts && start < thread_index(); ++start) before += shared_.next_place[start];
    __syncthreads();
    if (threadIdx.x < kStarts) shared_.next_place[threadIdx.x] = before;
  }

  /// Whether the tile starts after the one before, and so also reaches each tile across later than that does.
  __device__ bool follows(int index, const MaskedEntry& entry) const {
    if (entry.sequence < 0 || entry.tile == 0 || lines_.sharing_heads < work_.unit_heads) return false;
    const LineSummary& own = summary_of(index, 0);
    const LineSummary& before = summary_of(index - 1, 0);
    // Head by head, a shorter line from the same end would overtake.
    return work_.starts[index - 1] <= work_.starts[index] && before.end + (head_by_head() ? 1 : 0) <= own.end &&
           before.count == before.span().size() && own.count == own.span().size();
  }

  /// A stable counting sort by start, a round of entries at a time.
  __device__ void place_items() const {
    const int warp = threadIdx.x / kWarpSize;
    int open_chain = 0;
    for (int index = threadIdx.x; index - thread_index() < count_; index += kThreads) {
      const MaskedEntry entry = entry_at(index);
      const int items = items_of(entry);
      const int start = items != 0 ? work_.starts[index] : 0;
      if (work_.over_keys) {
        int chain;
        int newest;
        Scan<int>(shared_.chains)
            .InclusiveScan(
                follows(index, entry) ? open_chain : index, chain, [](int a, int b) { return max(a, b); }, newest);
        if (index < count_) work_.entries[index].chain = entry.tile - (index - chain);
        open_chain = newest;
      }

      for (int own = lane_index(); own < kStarts; own += kWarpSize) shared_.by_warp[warp][own] = 0;
      __syncwarp();
      const uint32_t peers = __match_any_sync(kWholeWarp, start);
      const uint32_t earlier = peers & ((1U << lane_index()) - 1);
      int place = 0;
      for (int bit = 0; __any_sync(kWholeWarp, items >> bit != 0); ++bit) {
        place += __popc(earlier & __ballot_sync(kWholeWarp, items >> bit & 1)) << bit;
      }
      if (peers >> lane_index() == 1) shared_.by_warp[warp][start] = place + items;
      __syncthreads();
      if (threadIdx.x < kStarts) {
        int next = shared_.next_place[threadIdx.x];
        for (auto& counts : shared_.by_warp) {
          const int count = counts[threadIdx.x];
          counts[threadIdx.x] = next;
          next += count;
        }
        shared_.next_place[threadIdx.x] = next;
      }
      __syncthreads();
      place += shared_.by_warp[warp][start];
      write_items(work_.items + place, index, entry, items);
      if (work_.leading_units != 0) {
        const bool trails = items != 0 && unit_of(index) >= work_.leading_units;
        keep_least(shared_.trailing_start, trails ? start : kMaxWorkItems);
        keep_least(shared_.trailing_place, trails ? place : kMaxWorkItems);
      }
      __syncwarp();
    }
    __syncthreads();
  }

  __device__ void write_items(MaskedItem* items, int index, const MaskedEntry& entry, int count) const {
    const int unit = unit_of(index);
    const bool split = count > 1;
    const int first_slot = split ? atomicAdd(&shared_.slots, count) : -1;
    for (int n = 0; n < count; ++n) {
      MaskedItem item{entry.sequence, unit, entry.tile, -1, {0, entry.steps}};
      if (split) {
        item.slot = first_slot + n;
        item.steps = {static_cast<int>(int64_t{entry.steps} * n / count),
                      static_cast<int>(int64_t{entry.steps} * (n + 1) / count)};
        work_.splits[item.slot] = {entry.sequence, unit, entry.tile, n == 0 ? count : 0};
      }
      items[n] = item;
    }
  }

  const Params& params_;
  const TileLines& lines_;
  const MaskedWork& work_;
  Shared& shared_;
  int count_;   // of entries
  float time_;  // in steps, if all blocks had the same
  int piece_;   // the fewest steps of a piece
};

__global__ void __launch_bounds__(kThreads) order(const __grid_constant__ Job job) {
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
  Job job{params, tiles.lines(work.over_keys), work};
  launch_kernel(reinterpret_cast<const void*>(order), {1, kThreads, 0, /*early=*/true}, job, launch,
                "ordering the work under the mask");
}

}  // namespace clearhead::detail::gpu
