#include "backends/ampere/passes.hpp"

#include <cfloat>

#include "backends/gpu/launch.hpp"
#include "backends/gpu/side_results.hpp"
#include "core/settled_delta.hpp"

namespace clearhead::detail::ampere {
namespace {

/// What the blocks that run together may stream, so that they find it in the L2 cache.
constexpr int64_t kSectionBytes = 16 << 20;

template <Pass kPass, DType kDType, int kDim = 32>
const void* find_kernel(const KernelKey& key) {
  if constexpr (kDim < kLargestDim) {
    if (key.dim > kDim) return find_kernel<kPass, kDType, 2 * kDim>(key);
  }
  return kernel_address<kPass, kDType, kDim>(key);
}

template <Pass kPass>
const void* find_kernel(const KernelKey& key) {
  if (key.dtype == DType::bfloat16) return find_kernel<kPass, DType::bfloat16>(key);
  if (key.dtype == DType::float16) return find_kernel<kPass, DType::float16>(key);
  return find_kernel<kPass, DType::float32>(key);
}

/// The costliest causal tile takes twice the average, so this many tiles can end evenly.
int items_to_fill(const Machine& machine, int resident) {
  return machine.multiprocessors * resident * 5 / 2;
}

/// `list` arrives with its tiles and heads. `row_bytes` is what streams past a unit, for each of its rows.
gpu::WorkList place_schedule(const Params& params, gpu::WorkList list, int64_t row_bytes, int last_section_items,
                             bool in_order, WorkspaceCursor& workspace) {
  list.section_items = static_cast<int>(kSectionBytes / (greater<int64_t>(row_bytes, 1) * list.tile_rows));
  if (params.ragged() || in_order) list.table = workspace.take<gpu::WorkTable>(1);
  if (params.ragged()) list.sorted = workspace.take<gpu::ListedSequence>(params.batch);
  list.last_section_items = last_section_items;
  return list;
}

/// The fewest parts of a group that give enough items.
int group_parts(const Params& params, int tile_rows, int wanted_items) {
  const int64_t items =
      int64_t{ceil_div(params.keys.rows, tile_rows)} * (params.packed ? 1 : params.batch) * params.keys.heads;
  int parts = 1;
  while (parts < params.group() && (params.group() % parts != 0 || items * parts < wanted_items)) ++parts;
  return parts;
}

Rows place_parts(const Params& params, int parts, int dim, WorkspaceCursor& workspace) {
  const int64_t head_stride = int64_t{params.keys.rows} * dim;
  const int64_t batch_stride = head_stride * params.keys.heads * parts;
  return {workspace.take<float>(batch_stride * (params.packed ? 1 : params.batch)), params.packed ? 0 : batch_stride,
          head_stride, dim};
}

gpu::WorkList place_forward_schedule(const Params& params, const ForwardShape& shape, const Machine& machine,
                                     WorkspaceCursor& workspace) {
  const int row_bytes = (params.key_dim + params.value_dim) * size_of(params.dtype) / params.group();
  return place_schedule(params, {.tile_rows = shape.queries, .heads = params.queries.heads}, row_bytes,
                        items_to_fill(machine, shape.resident), /*in_order=*/false, workspace);
}

KernelKey invariant_key_for(const Params& params) {
  return invariant_key(params.dtype, kernel_for(params).dim);
}

template <class Arguments>
void order_work(const Arguments& arguments, const Launch& launch) {
  gpu::order_masked_work(arguments.params, arguments.mask, arguments.masked_work, launch);
  list_work(arguments, launch);
}

}  // namespace

ForwardArguments arrange(const Params& params, const ForwardTensors& tensors, const Machine& machine,
                         WorkspaceCursor& workspace) {
  const ForwardShape shape = forward_shape(kernel_for(params));
  ForwardArguments arguments{params, tensors, gpu::ScoreConstants(params)};
  arguments.schedule = place_forward_schedule(params, shape, machine, workspace);
  arguments.mask = gpu::place_mask_tiles(params, {shape.queries, shape.keys}, gpu::LineDetail::bits,
                                         gpu::LineDetail::none, workspace);
  arguments.masked_work = gpu::place_masked_work(
      params, arguments.mask, {.unit_heads = params.group(), .blocks = machine.multiprocessors * shape.resident},
      /*splits=*/false, workspace);
  return arguments;
}

gpu::decoding::Rounding invariant_rounding(const Params& params) {
  const auto scale = static_cast<float>(params.scale);
  const bool changes = params.softcap != 0 || params.alibi_slopes.data != nullptr || !(scale >= FLT_MIN);
  return {.tile_keys = forward_shape(invariant_key_for(params)).keys,
          .unit = changes ? 1 : scale,
          .changes = changes,
          .quick = false,
          .scales_early = false};
}

InvariantArguments arrange_invariant(const Params& params, const ForwardTensors& tensors, const Machine& machine,
                                     WorkspaceCursor& workspace) {
  const KernelKey key = invariant_key_for(params);
  InvariantArguments arguments{{params, tensors, gpu::ScoreConstants(params)}};
  arguments.schedule = place_forward_schedule(params, forward_shape(key), machine, workspace);
  arguments.changes_scores = invariant_rounding(params).changes;
  if (params.deterministic && has_segments(key.dtype, key.dim) && params.keys.rows > gpu::kSegmentKeys) {
    arguments.totals = workspace.take<float>(params.row_count() * gpu::stored_row_floats(key.dim));
  }
  return arguments;
}

void run_listed(InvariantArguments arguments, const Launch& launch) {
  const KernelKey key = invariant_key_for(arguments.params);
  const ForwardShape shape = forward_shape(key);
  gpu::launch_kernel(invariant_kernel_address(key),
                     {arguments.schedule.most_items(arguments.params), shape.threads(), shape.shared_bytes(key)},
                     arguments, launch, "running the ampere backend's forward");
}

BackwardArguments arrange(const Params& params, const BackwardTensors& tensors, const Machine& machine,
                          WorkspaceCursor& workspace) {
  const BackwardShape shape = backward_shape(backward_kernel_for(params, machine.shared_memory_bytes));
  const int wanted_items = items_to_fill(machine, shape.resident);
  BackwardArguments arguments{params, tensors, gpu::ScoreConstants(params)};
  GroupParts& parts = arguments.parts;
  parts.count = group_parts(params, shape.keys, wanted_items);
  parts.heads = params.group() / parts.count;

  const int sum_columns = round_up(params.key_dim, QueryGradientSums::kBlockColumns);
  const int64_t row_bytes = (params.key_dim + params.value_dim) * size_of(params.dtype) + sum_columns * 4;
  arguments.schedule =
      place_schedule(params, {.over_keys = true, .tile_rows = shape.keys, .heads = params.keys.heads * parts.count},
                     row_bytes * parts.heads, wanted_items, params.deterministic, workspace);
  arguments.mask = gpu::place_mask_tiles(params, {shape.queries, shape.keys},
                                         params.deterministic ? gpu::LineDetail::bits : gpu::LineDetail::none,
                                         gpu::LineDetail::bits, workspace);
  arguments.masked_work = gpu::place_masked_work(params, arguments.mask,
                                                 {.over_keys = true,
                                                  .unit_heads = parts.heads,
                                                  .blocks = machine.multiprocessors * shape.resident,
                                                  .in_order = params.deterministic},
                                                 /*splits=*/false, workspace);
  arguments.delta = workspace.take<float>(params.row_count());

  const size_t before_zeroed = workspace.used();
  arguments.sums = {workspace.take<float>(params.row_count() * sum_columns), params.row_count()};
  if (parts.count > 1) {
    parts.grad_k = place_parts(params, parts.count, params.key_dim, workspace);
    parts.grad_v = place_parts(params, parts.count, params.value_dim, workspace);
  }
  if (settles_deltas(params)) arguments.row_sums.data = workspace.take<float>(params.row_count());
  if (params.deterministic) {
    const gpu::WorkList query_tiles{.tile_rows = shape.queries, .heads = params.queries.heads};
    arguments.turns = workspace.take<int>(query_tiles.most_items(params));
    if (settles_deltas(params)) arguments.row_sums.turns = workspace.take<int>(query_tiles.most_items(params));
  }
  arguments.zeroed_bytes = static_cast<int64_t>(workspace.used() - before_zeroed);
  return arguments;
}

void run(ForwardArguments arguments, const Launch& launch) {
  const Params& params = arguments.params;
  const KernelKey key = kernel_for(params);
  const ForwardShape shape = forward_shape(key);
  gpu::classify_tiles(params, arguments.mask, launch);
  order_work(arguments, launch);
  gpu::launch_kernel(find_kernel<Pass::forward>(key),
                     {arguments.schedule.most_items(params), shape.threads(), shape.shared_bytes(key)}, arguments,
                     launch, "running the ampere backend's forward");
}

void run(BackwardArguments arguments, const Launch& launch) {
  const Params& params = arguments.params;
  const KernelKey key = backward_kernel_for(params, launch.machine.shared_memory_bytes);
  const BackwardShape shape = backward_shape(key);
  gpu::classify_tiles(params, arguments.mask, launch);
  order_work(arguments, launch);
  prepare_backward(arguments, launch);
  const auto run_kernel = [&](BackwardArguments& pass) {
    gpu::launch_kernel(find_kernel<Pass::backward>(key),
                       {arguments.schedule.most_items(params), shape.threads(), shape.shared_bytes(key)}, pass, launch,
                       "running the ampere backend's backward");
  };
  if (settles_deltas(params)) {
    BackwardArguments summing = arguments;
    summing.row_sums.running = true;
    summing.turns = arguments.row_sums.turns;
    run_kernel(summing);
    settle_deltas(arguments, launch);
    order_work(arguments, launch);  // the first pass has claimed every item
  }
  run_kernel(arguments);
  finish_backward(arguments, launch);
  gpu::write_sink_gradient(params, arguments.tensors, arguments.delta, launch);
  gpu::write_bias_gradient(params, arguments.tensors, arguments.delta, launch);
}

}  // namespace clearhead::detail::ampere
