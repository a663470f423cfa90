// Decoding is bound by reading the cache. One wave of blocks divides the keys evenly (decoding/runs.hpp), and a second
// kernel, which is already waiting when they end, merges the rows that were shared.
#include "backends/mma/decoding.hpp"

#include <cub/block/block_scan.cuh>

#include "backends/gpu/launch.hpp"
#include "backends/mma/decoding/merge.cuh"
#include "backends/mma/decoding/worker.cuh"

namespace clearhead::detail::gpu {
namespace decoding {
namespace {

constexpr int kThreads = kWarps * kWarpSize;

/// As far as registers go. The workers fill every place, or some multiprocessors would get more of them than others,
/// and those would lag.
constexpr int kResidentWorkers = 3;

/// Of shared memory, by the system for each block.
constexpr int kReservedBytes = 1024;

/// The blocks after the workers check the table.
constexpr int kCheckers = 8;

struct CheckedSequence {
  Sequence sequence;
  bool valid;
};

__device__ __forceinline__ CheckedSequence checked_sequence(const Params& params, int index) {
  return {sequence_of(params, index), lengths_valid(params, index)};
}

__device__ __noinline__ CheckedSequence any_sequence(const Params& params, int index) {
  return checked_sequence(params, index);
}

/// Memory is idle until the first keys are asked for, and reading lengths of unknown form takes hundreds of
/// instructions. The usual form is contiguous int32: lengths for the keys, and starts or nothing for the queries.
__device__ __forceinline__ CheckedSequence read_sequence(const Arguments& arguments, int index) {
  const Params& params = arguments.params;
  if (!arguments.usual_lengths) return any_sequence(params, index);
  Params usual;
  usual.align = params.align;
  usual.queries = {params.queries.rows, 0, {params.queries.starts.data}};
  usual.keys = {params.keys.rows, 0, {}, {params.keys.lengths.data}};
  return checked_sequence(usual, index);
}

bool has_usual_lengths(const Params& params) {
  const auto is_usual = [](const Integers& integers) { return integers.stride == 1 && !integers.wide; };
  return is_usual(params.queries.starts) && is_usual(params.keys.lengths) && params.queries.lengths.data == nullptr &&
         params.keys.starts.data == nullptr;
}

/// The line of all units. Each thread measures a stretch of consecutive sequences.
struct Line {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  int starts[kThreads];  // of each stretch
  Scan::TempStorage scan;

  __device__ static int stretch(const Params& params) { return ceil_div(params.batch, kThreads); }

  /// The whole block calls this. Returns the line's length, or -1 if a sequence's is invalid.
  __device__ __forceinline__ int measure(const Arguments& arguments, int tile_keys) {
    const Params& params = arguments.params;
    const int first = thread_index() * stretch(params);
    int own = 0;
    bool valid = true;
#pragma unroll 1
    for (int index = first; index < lesser(first + stretch(params), params.batch); ++index) {
      const CheckedSequence checked = read_sequence(arguments, index);
      valid &= checked.valid;
      if (valid) own += Units(params, checked.sequence, arguments.division, tile_keys).total_length();
    }
    int length = 0;
    Scan(scan).ExclusiveSum(own, starts[thread_index()], length);
    return __syncthreads_and(valid) != 0 ? length : -1;
  }

  /// The last stretch that starts at or before this place. A whole warp calls this.
  __device__ __forceinline__ int stretch_with(int place) const {
    int started = 0;
#pragma unroll
    for (int first = 0; first < kThreads; first += kWarpSize) started += starts[first + lane_index()] <= place ? 1 : 0;
    return __reduce_add_sync(kWholeWarp, started) - 1;
  }
};

__device__ __noinline__ void check_table(const Arguments& arguments, int checker, bool valid) {
  if (checker >= kCheckers) return;  // it only completes a pair
  const WarpShare share{checker * kWarps + thread_index() / kWarpSize, kCheckers * kWarps};
  if (valid && arguments.params.paged()) valid = __syncthreads_and(entries_valid(arguments.params, share)) != 0;
  if (threadIdx.x == 0) arguments.verdicts[checker] = valid ? 1 : 0;
}

#if __CUDA_ARCH__ >= 900
#define CLEARHEAD_IN_PAIRS __cluster_dims__(2)
#else
#define CLEARHEAD_IN_PAIRS
#endif

template <class T, int kDim, int kKeys>
__global__ void CLEARHEAD_IN_PAIRS __launch_bounds__(kThreads, kResidentWorkers)
    decoding_kernel(const __grid_constant__ Arguments arguments) {
  using Block = Worker<T, kDim, kKeys>;
  static_assert(sizeof(typename Block::Shared) == worker_bytes(kDim, kKeys));
  __shared__ Line line;
  const Params& params = arguments.params;
  const Division& division = arguments.division;
  const auto worker = static_cast<int>(blockIdx.x);
  const int team = arguments.team_size.quotient(worker);
  const int member = arguments.team_size.rest(worker);
  await_previous_kernel();

  // 1. Find this team's run.
  const int length = line.measure(arguments, kKeys);
  if (team >= division.teams) return check_table(arguments, worker - arguments.workers(), length >= 0);
  if (threadIdx.x == 0) arguments.unfinished[worker].pieces = 0;
  if (length < 0) return;
  const int run = division.run_length(length);
  const int begin = team * run;
  const int end = lesser(begin + run, length);
  if (begin >= end) return;

  // 2. Take this member's rows of each unit that reaches into it.
  const int stretch = line.stretch_with(begin);
  int start = line.starts[stretch];
  for (int index = stretch * Line::stretch(params); start < end; ++index) {
    const Sequence sequence = read_sequence(arguments, index).sequence;
    const Units units(params, sequence, division, kKeys);
#pragma unroll 1
    for (int unit = 0; unit < units.count && start < end; ++unit, start += units.length()) {
      const int first_row = unit * division.team_rows + arguments.key_heads.quotient(member) * kWorkerRows;
      const RowBlock rows{index, sequence.queries.start, arguments.key_heads.rest(member), first_row,
                          lesser(sequence.queries.length * division.group - first_row, kWorkerRows)};
      if (start + units.length() <= begin || rows.count <= 0) continue;
      const Share share(division, run, team, units.tiles, start);
      if (!share.owned() && share.tiles().empty()) continue;
      Block(arguments, dynamic_shared<typename Block::Shared>(), rows, sequence, member, warp_index())
          .run(share, units.keys);
      if (share.owned() && share.pieces() > 1 && threadIdx.x == 0)
        arguments.unfinished[worker] = {rows, share.pieces()};
    }
  }
}

/// Zeros in the unused rows, or NaN in all.
__device__ __noinline__ void fill_results(const Arguments& arguments, bool valid) {
  const auto warps = static_cast<int>(blockDim.x / kWarpSize);
  const WarpShare share{static_cast<int>(blockIdx.x) * warps + thread_index() / kWarpSize,
                        static_cast<int>(gridDim.x) * warps};
  fill_unused_results(arguments.params, arguments.tensors, valid, share);
}

/// A block for each worker. Its threads have registers for kInFlight pieces.
template <int kInFlight>
__global__ void __launch_bounds__(kThreads * 4, kInFlight == 8 ? 1 : 2)
    merge_kernel(const __grid_constant__ Arguments arguments) {
  const Params& params = arguments.params;
  const auto worker = static_cast<int>(blockIdx.x);
  const float* first_row =
      arguments.stored_row(arguments.team_size.quotient(worker), arguments.team_size.rest(worker), 0);
  const bool fills = has_unused_rows(params.queries, params.batch);
  const int fours = arguments.columns / 4;
  await_previous_kernel();

  const Unfinished unit = arguments.unfinished[worker];
  bool valid = true;
#pragma unroll
  for (int checker = 0; checker < kCheckers; ++checker) valid &= arguments.verdicts[checker] != 0;
#pragma unroll 1
  for (int item = thread_index(); valid && unit.pieces != 0 && item < unit.rows.count * fours; item += blockDim.x) {
    const int row = item / fours;
    merge_four<kInFlight>(arguments, unit, first_row + row * piece_row_floats(arguments.columns), row,
                          item & (fours - 1));
  }
  if (fills || !valid) fill_results(arguments, valid);
}

/// Of a sequence that decodes, as far as the host can tell.
int usual_queries(const Params& params) {
  if (!decodes_alone(params)) return 1;
  return lesser(params.packed ? ceil_div(params.queries.rows, greater(params.batch, 1)) : params.queries.rows,
                kFewQueries);
}

/// For each team. A run holds no more segments than the table or, unless pages are shared, the cache.
int room_for_pieces(const Params& params, int teams) {
  constexpr int kLeast = 8;
  if (!params.deterministic) return 2;
  const int64_t held = params.paged() ? int64_t{params.pages.count} * params.pages.size
                                      : int64_t{params.packed ? 1 : params.batch} * params.keys.rows;
  const int64_t in_a_run = 2 * ceil_div<int64_t>(held, int64_t{teams} * kSegmentKeys) + 2;
  return static_cast<int>(
      lesser<int64_t>(ceil_div(params.keys.rows, kSegmentKeys) + 1, greater<int64_t>(in_a_run, kLeast)));
}

Arguments lay_out(const Params& params, const Rounding& rounding, const Machine& machine, WorkspaceCursor& workspace) {
  Arguments arguments{};
  arguments.params = params;
  arguments.constants = ScoreConstants(params);
  arguments.rounding = rounding;
  arguments.columns = shared_head_class(params);
  arguments.group = Divisor(params.group());
  arguments.page_size = Divisor(greater(params.pages.size, 1));
  arguments.key_heads = Divisor(params.keys.heads);

  // A team has workers for a usual sequence's rows, so that those which read the same keys do so at the same time.
  const int longest = decodes_alone(params) ? params.queries.rows : lesser(params.queries.rows, kFewQueries);
  const int usual_rows = usual_queries(params) * params.group();
  const int block_bytes = worker_bytes(arguments.columns, rounding.tile_keys) + static_cast<int>(sizeof(Line));
  const int resident =
      lesser((machine.shared_memory_bytes + kReservedBytes) / (block_bytes + kReservedBytes), kResidentWorkers);
  const int workers = greater(machine.multiprocessors * resident - kCheckers, 1);
  const int row_blocks = greater(lesser(ceil_div(usual_rows, kWorkerRows), workers / params.keys.heads), 1);
  const int teams = greater(workers / (params.keys.heads * row_blocks), 1);
  arguments.team_size = Divisor(params.keys.heads * row_blocks);
  arguments.piece_rows = lesser(longest * params.group(), kWorkerRows);
  arguments.division = {.segment_tiles = params.deterministic ? kSegmentKeys / rounding.tile_keys : 0,
                        .group = params.group(),
                        .team_rows = row_blocks * kWorkerRows,
                        .most_queries = longest,
                        .teams = teams,
                        .team_pieces = room_for_pieces(params, teams)};
  arguments.evict_first = row_blocks == 1;
  arguments.paired = params.keys.heads % 2 == 0;
  arguments.usual_lengths = has_usual_lengths(params);

  arguments.pieces = workspace.take<float>(int64_t{teams} * arguments.division.team_pieces * arguments.piece_floats());
  arguments.unfinished = workspace.take<Unfinished>(arguments.workers());
  arguments.verdicts = workspace.take<int>(kCheckers);
  return arguments;
}

template <class T, int kDim = kSmallestHeadClass, int kKeys = 64>
void launch_workers(Arguments& arguments, const Launch& launch) {
  if constexpr (kDim < kLargestHeadClass && kKeys == 64) {
    if (arguments.columns > kDim) return launch_workers<T, 2 * kDim>(arguments, launch);
    if (arguments.rounding.tile_keys > kKeys) return launch_workers<T, kDim, 2 * kKeys>(arguments, launch);
  }
  launch_kernel(reinterpret_cast<const void*>(&decoding_kernel<T, kDim, kKeys>),
                {round_up(arguments.workers() + kCheckers, 2), kThreads, worker_bytes(kDim, kKeys), true}, arguments,
                launch, "decoding");
}

}  // namespace
}  // namespace decoding

size_t decoding_workspace(const Params& params, const decoding::Rounding& rounding, const Machine& machine) {
  WorkspaceCursor workspace;
  decoding::lay_out(params, rounding, machine, workspace);
  return workspace.used();
}

void decode(const Params& params, const ForwardTensors& tensors, const decoding::Rounding& rounding,
            const Launch& launch) {
  using namespace decoding;
  if (params.row_count() == 0) return;
  WorkspaceCursor workspace(launch.workspace);
  Arguments arguments = lay_out(params, rounding, launch.machine, workspace);
  arguments.tensors = tensors;
  if (params.dtype == DType::bfloat16) {
    launch_workers<Bfloat16>(arguments, launch);
  } else {
    launch_workers<Float16>(arguments, launch);
  }
  const int usual_fours = lesser(usual_queries(params) * params.group(), kWorkerRows) * arguments.columns / 4;
  const int threads = lesser(round_up(usual_fours, kThreads), 4 * kThreads);
  launch_kernel(reinterpret_cast<const void*>(threads > kThreads ? &merge_kernel<3> : &merge_kernel<8>),
                {arguments.workers(), threads, 0, true}, arguments, launch, "merging decoding's pieces");
}

}  // namespace clearhead::detail::gpu
