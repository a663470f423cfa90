// A small made-up problem that reaches the same kernels as a real call.
#pragma once

#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "core/results.hpp"
#include "planner/rules.hpp"

namespace clearhead::detail::runtime {

struct MaskRecipe {
  int ranges = 1;  // for each key
  int block_queries = 1;
  int block_keys = 1;
  bool by_head = false;
  bool by_query_head = false;

  // NOLINTNEXTLINE(modernize-use-nullptr): it misreads the generated comparison with 0
  auto operator<=>(const MaskRecipe&) const = default;
};

MaskRecipe mask_recipe_for(const Params& params, Settings settings, TrialSize size);

inline int64_t count_of(Sizes shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

/// All that a trial depends on. A call's lengths count only where they select another kernel, and a later option
/// only as a setting: the first call that sets it gives the trial its value.
struct Recipe {
  FamilyId family;
  std::optional<FamilyId> backward;  // set in training
  int compute_capability;
  Settings settings;
  DType dtype;
  DType bias_dtype;
  int key_dim;
  int value_dim;
  TrialSize size;
  int page_size;  // 0 without paging
  MaskRecipe mask;
  Align align;
  bool bounded_left;
  bool bounded_right;
  bool positive_scale;

  // NOLINTNEXTLINE(modernize-use-nullptr): it misreads the generated comparison with 0
  auto operator<=>(const Recipe&) const = default;
};

/// Of two families that share a call, the one that borrows a pass from the other. It sizes the trial, and takes the
/// blame.
FamilyId on_trial(FamilyId forward, std::optional<FamilyId> backward);

/// For a trial of `family`'s forward, followed by `backward`'s backward if the call trains.
Recipe recipe_for(const Situation& situation, FamilyId family, std::optional<FamilyId> backward);

/// The defaults, but for the call's values in the table's rows from `first` on. A tensor would not fit a trial's sizes.
Arguments later_options_of(const Arguments& call, size_t first = kFirstReleaseArguments);

/// Its inputs and results lie in one block of memory, so that one copy takes them to a GPU and one brings them back.
class TrialProblem {
 public:
  struct Placed {
    Params params;
    ForwardTensors forward;
    BackwardTensors backward;  // empty unless params.training
  };

  /// The values are the same whether `dtype` is the recipe's or float64. Results start as NaN.
  TrialProblem(const Recipe& recipe, DType dtype, const Arguments& call);

  std::span<std::byte> memory() { return memory_; }

  /// As a backend sees it when a copy of memory() is at `base`.
  Placed at(void* base, Device device) const;
  Arguments arguments_at(void* base, Device device) const;

  /// Empty if this problem has no such tensor.
  std::vector<double> values_of(std::string_view name) const;

 private:
  struct Tensor {
    ResultSpec spec;
    size_t offset;
    int64_t count;
  };

  bool has(Settings settings) const { return (recipe_.settings & settings) != 0; }
  bool is_self_attention() const { return recipe_.size.queries == recipe_.size.keys && recipe_.page_size == 0; }

  void* add(std::string_view name, const ResultSpec& spec);
  void add_random(std::string_view name, DType dtype, Sizes shape, float centre = 0, float radius = 2);
  void add_integers(std::string_view name, Sizes shape, std::initializer_list<int> values);
  int64_t add_side(std::string_view starts, std::string_view lengths, int longest);
  int64_t add_page_table();
  void add_mask(int64_t batch, int64_t heads, int64_t key_heads, int64_t queries, int64_t keys);
  void add_ranges(std::vector<int64_t> shape, int64_t queries, int64_t keys);
  void add_blocks(std::vector<int64_t> shape, int64_t queries);
  void add_inputs(DType dtype);
  void add_results();

  OptionalView view(std::string_view name, void* base, Device device) const;
  OptionalView ranges_view(void* base, Device device) const;

  Recipe recipe_;
  Arguments later_options_;
  std::mt19937 random_;
  std::vector<std::byte> memory_;
  std::map<std::string_view, Tensor> tensors_;
  std::vector<int64_t> ranges_shape_;  // it may have more dimensions than a ResultSpec
  std::vector<int64_t> ranges_strides_;
};

}  // namespace clearhead::detail::runtime
