#include "runtime/trial_problem.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/remainder.hpp"
#include "core/validate.hpp"

namespace clearhead::detail::runtime {
namespace {

using Shape = std::vector<int64_t>;

constexpr int kGapRows = 3;
constexpr std::byte kNanByte{0xFF};

/// Of the first of two ragged sequences, so that the second starts in the middle of a tile.
int shorter(int length) {
  return length / 3 + 1;
}

/// A head of under 8 values gives too few results to judge, which may all be small by chance. One with 8 more is padded
/// alike, and has the same head-size class.
int judgeable(int head_size) {
  return head_size < 8 ? head_size + 8 : head_size;
}

/// Keeps the cache small, and whether a tile divides its pages.
int judgeable_page(int page_size) {
  constexpr int kLargestTile = 256;
  return page_size <= kLargestTile ? page_size : kLargestTile + page_size % kLargestTile;
}

}  // namespace

FamilyId on_trial(FamilyId forward, std::optional<FamilyId> backward) {
  return backward == FamilyId::cudnn ? FamilyId::cudnn : forward;
}

Recipe recipe_for(const Situation& situation, FamilyId family, std::optional<FamilyId> backward) {
  const Params& params = situation.params;
  // No reference can draw cuDNN's dropout mask.
  const Settings left_out = kCircumstances | (family == FamilyId::cudnn ? named({"dropout"}) : 0);
  const TrialSize size = families()[on_trial(family, backward)].trial_size(params, situation.host.machine);
  return {.family = family,
          .backward = params.training ? backward : std::nullopt,
          .compute_capability = situation.host.machine.compute_capability,
          .settings = situation.settings & ~left_out,
          .dtype = params.dtype,
          .bias_dtype = params.bias.dtype == params.dtype ? params.dtype : DType::float32,
          .key_dim = judgeable(params.key_dim),
          .value_dim = judgeable(params.value_dim),
          .size = size,
          .page_size = judgeable_page(params.pages.size),
          .mask = mask_recipe_for(params, situation.settings, size),
          .align = params.align,
          .bounded_left = params.band.left != kUnbounded,
          .bounded_right = params.band.right != kUnbounded,
          .positive_scale = params.scale > 0};
}

Arguments later_options_of(const Arguments& call, size_t first) {
  Arguments options;
  for_each_row_from(first, [&]<class T>(std::string_view /*name*/, T Arguments::*member) {
    if constexpr (!kIsTensor<T>) options.*member = call.*member;
  });
  return options;
}

// NOLINTNEXTLINE(cert-msc32-c,cert-msc51-cpp): every process must come to the same verdict
TrialProblem::TrialProblem(const Recipe& recipe, DType dtype, const Arguments& call)
    : recipe_(recipe), later_options_(later_options_of(call)) {
  add_inputs(dtype);
  add_results();
}

void* TrialProblem::add(std::string_view name, const ResultSpec& spec) {
  const Tensor tensor{spec, memory_.size(), count_of(spec.shape())};
  const auto bytes = static_cast<size_t>(tensor.count * size_of(spec.dtype()));
  memory_.resize(tensor.offset + round_up(bytes, kWorkspaceAlignment), kNanByte);
  tensors_.emplace(name, tensor);
  return &memory_[tensor.offset];
}

void TrialProblem::add_random(std::string_view name, DType dtype, Sizes shape, float centre, float radius) {
  void* data = add(name, {dtype, shape});
  std::uniform_real_distribution<float> values(centre - radius, centre + radius);
  for (int64_t index = 0, count = count_of(shape); index < count; ++index) {
    const float value = values(random_);
    store_float(data, dtype, index, size_of(recipe_.dtype) == 2 ? rounded_to(recipe_.dtype, value) : value);
  }
}

/// Takes as many values as the shape holds.
void TrialProblem::add_integers(std::string_view name, Sizes shape, std::initializer_list<int> values) {
  std::copy_n(values.begin(), count_of(shape), static_cast<std::int32_t*>(add(name, {DType::int32, shape})));
}

/// Adds the lengths of two sequences, as far as the recipe has any. Returns the rows of this side's tensors.
int64_t TrialProblem::add_side(std::string_view starts, std::string_view lengths, int longest) {
  const bool packed = has(named({"packed"}));
  const int spare = recipe_.size.spare_rows;
  const bool has_lengths = has(named({"lengths"})) || (spare > 0 && !packed);
  if (has_lengths) add_integers(lengths, Shape{2}, {shorter(longest), longest});
  if (!packed) return longest + spare;
  const int gap = has_lengths ? kGapRows : 0;
  const int end = shorter(longest) + longest + 2 * gap;
  add_integers(starts, Shape{3}, {0, shorter(longest) + gap, end});
  return end + 2 * spare;
}

/// Adds the keys' lengths too. Returns the number of pages in the cache.
int64_t TrialProblem::add_page_table() {
  const int longest = recipe_.size.keys;
  add_integers("lengths_kv", Shape{2}, {shorter(longest), longest});
  const Shape shape{2, ceil_div(longest, recipe_.page_size)};
  const std::span table(static_cast<std::int32_t*>(add("page_table", {DType::int32, shape})), count_of(shape));
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, random_);
  return count_of(shape);
}

void TrialProblem::add_inputs(DType dtype) {
  const TrialSize size = recipe_.size;
  const int64_t queries = add_side("cu_seqlens_q", "lengths_q", size.queries);
  const int64_t pages = recipe_.page_size == 0 ? 0 : add_page_table();
  const int64_t keys = is_self_attention() || pages > 0 ? queries : add_side("cu_seqlens_kv", "lengths_kv", size.keys);
  const bool grouped = has(named({"grouped"}));
  const bool ragged = has(named({"packed", "lengths"})) || size.spare_rows > 0;
  // The reference's time allows four heads of full length, or two of the costlier ones.
  const bool costly = int64_t{size.queries} * size.keys * (recipe_.key_dim + recipe_.value_dim) > 6'000'000;
  const int64_t key_heads = grouped && costly ? 1 : 2;
  const int64_t heads = grouped ? 2 * key_heads : key_heads;
  const int64_t batch = ragged || !(grouped || costly) ? 2 : 1;

  const auto add_rows = [&](std::string_view name, int64_t rows, int64_t row_heads, int64_t columns) {
    const Shape shape{batch, rows, row_heads, columns};
    add_random(name, dtype, Sizes(shape).last(has(named({"packed"})) ? 3 : 4));
  };
  add_rows("q", queries, heads, recipe_.key_dim);
  for (const auto& [name, columns] : {std::pair{"k", recipe_.key_dim}, {"v", recipe_.value_dim}}) {
    if (pages > 0) add_random(name, dtype, Shape{pages, recipe_.page_size, key_heads, columns});
    if (pages == 0) add_rows(name, keys, key_heads, columns);
  }
  if (recipe_.backward) add_rows("grad_out", queries, heads, recipe_.value_dim);

  if (has(named({"mask"}))) {
    const Shape shape{batch, 1, queries, keys};
    auto* mask = static_cast<std::uint8_t*>(add("mask", {DType::boolean, shape}));
    std::generate_n(mask, count_of(shape), [&] { return random_() % 4 != 0; });
  }
  add_mask(batch, heads, key_heads, queries, keys);
  if (has(named({"bias"}))) {
    add_random("bias", dtype == DType::float64 ? dtype : recipe_.bias_dtype, Shape{1, heads, queries, keys}, 0, 1);
  }
  // Each is of a size at which leaving it out would show.
  const auto key_count = static_cast<float>(size.keys);
  if (has(named({"alibi"}))) add_random("alibi_slopes", DType::float32, Shape{heads}, 4 / key_count, 2 / key_count);
  if (has(named({"sinks"}))) add_random("sinks", DType::float32, Shape{heads}, std::log(key_count) - 1, 0.5F);
  if (has(named({"dropout"}))) {
    *static_cast<int64_t*>(add("seed", {DType::int64, Shape{1}})) = static_cast<int64_t>(random_());
  }
  if (has(named({"placements"})))
    add_integers("placements", Shape{batch, 3}, {7, 3, -2, 3, 5, size.keys - size.queries});
}

void TrialProblem::add_results() {
  // Only the shapes are read from these, since each tensor that is added may move the memory.
  const Arguments arguments = arguments_at(memory_.data(), Device::cpu());
  const Params params = validate(arguments);
  add("out", out_spec(arguments));
  add("lse", lse_spec(params));
  add("statistics", statistics_spec(params));
  if (has(named({"max_logit"}))) add("max_logit", max_logit_spec(params));
  if (!recipe_.backward) return;
  add("grad_q", gradient_spec(arguments.q));
  add("grad_k", gradient_spec(arguments.k));
  add("grad_v", gradient_spec(arguments.v));
  if (arguments.bias) add("grad_bias", gradient_spec(*arguments.bias));
  if (arguments.sinks) add("grad_sinks", gradient_spec(*arguments.sinks));
}

OptionalView TrialProblem::view(std::string_view name, void* base, Device device) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return std::nullopt;
  return found->second.spec.view(static_cast<std::byte*>(base) + found->second.offset, device);
}

Arguments TrialProblem::arguments_at(void* base, Device device) const {
  const auto tensor = [&](std::string_view name) { return view(name, base, device); };
  const int keys = recipe_.size.keys;
  Arguments arguments = later_options_;
  arguments.layout = has(named({"packed"})) ? Layout::thd : Layout::bshd;
  arguments.q = tensor("q").value();
  arguments.k = tensor("k").value();
  arguments.v = tensor("v").value();
  arguments.cu_seqlens_q = tensor("cu_seqlens_q");
  arguments.cu_seqlens_kv = tensor("cu_seqlens_kv");
  arguments.lengths_q = tensor("lengths_q");
  arguments.lengths_kv = tensor(is_self_attention() ? "lengths_q" : "lengths_kv");
  arguments.page_table = tensor("page_table");
  arguments.placements = tensor("placements");
  arguments.mask = tensor("mask");
  arguments.mask_ranges = ranges_view(base, device);
  arguments.mask_blocks = tensor("mask_blocks");
  arguments.mask_cuts = tensor("mask_cuts");
  arguments.mask_patterns = tensor("mask_patterns");
  arguments.mask_block_queries = recipe_.mask.block_queries;
  arguments.mask_block_keys = recipe_.mask.block_keys;
  arguments.bias = tensor("bias");
  arguments.alibi_slopes = tensor("alibi_slopes");
  arguments.sinks = tensor("sinks");
  arguments.seed = tensor("seed");

  arguments.align = recipe_.align;
  arguments.causal = has(named({"causal"}));
  if (recipe_.bounded_left) arguments.window_left = keys * 3 / 5;
  if (recipe_.bounded_right) arguments.window_right = keys / 5;
  if (has(named({"chunk"}))) arguments.chunk = keys * 2 / 5;
  arguments.scale = (recipe_.positive_scale ? 1 : -1) / std::sqrt(recipe_.key_dim);
  if (has(named({"softcap"}))) arguments.softcap = 2;
  if (has(named({"dropout"}))) arguments.dropout = 0.25;
  arguments.deterministic = has(named({"deterministic"}));
  arguments.training = recipe_.backward.has_value();
  return arguments;
}

TrialProblem::Placed TrialProblem::at(void* base, Device device) const {
  const auto tensor = [&](std::string_view name) { return view(name, base, device); };
  const Arguments arguments = arguments_at(base, device);
  const OutputViews outputs{tensor("out").value(), tensor("lse").value(), tensor("statistics").value().data,
                            tensor("max_logit")};
  Placed placed{validate(arguments), {}, {}};
  placed.forward = validate_forward(arguments, placed.params, outputs);
  if (!recipe_.backward) return placed;
  const GradientViews gradients{.grad_out = tensor("grad_out").value(),
                                .grad_lse = {},
                                .grad_q = tensor("grad_q").value(),
                                .grad_k = tensor("grad_k").value(),
                                .grad_v = tensor("grad_v").value(),
                                .grad_bias = tensor("grad_bias"),
                                .grad_sinks = tensor("grad_sinks")};
  placed.backward = validate_backward(arguments, placed.params, outputs, gradients);
  return placed;
}

std::vector<double> TrialProblem::values_of(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return {};
  const Tensor& tensor = found->second;
  std::vector<double> values(tensor.count);
  for (int64_t index = 0; index < tensor.count; ++index) {
    values[index] = load_float<double>(&memory_[tensor.offset], tensor.spec.dtype(), index);
  }
  return values;
}

}  // namespace clearhead::detail::runtime
