// The operators through which Python drives a Ring, which it holds as a tensor.
#include <cstring>

#include "torch/pass.hpp"
#include "torch/ring/ring.hpp"

namespace clearhead::detail::binding::ring {
namespace {

using torch::stable::detail::from;

static_assert(std::is_trivially_copyable_v<ParsedCall>);
constexpr int64_t kCallWords = ceil_div(sizeof(ParsedCall), sizeof(int64_t));
constexpr int64_t kLotWords = sizeof(Lot) / sizeof(int64_t);
constexpr int64_t kRingBytes = sizeof(Ring);

Results<0> check_whole(Stack stack) {
  Inputs inputs(stack);
  const auto ranks = inputs.stack.take<int64_t>();
  validate_whole(inputs.parse().arguments, ranks);
  return {};
}

/// The parsed options and then the lots, which many calls can share.
Results<1> make_plan(Stack stack) {
  Inputs inputs(stack);
  const auto lots = inputs.stack.take<std::vector<int64_t>>();
  const ParsedCall call = inputs.parse();
  const Result plan("the ring's plan", {DType::int64, std::array{kCallWords + std::ssize(lots)}}, Device::cpu());
  auto* words = static_cast<int64_t*>(plan.view().data);
  std::memcpy(words, &call, sizeof(call));
  std::ranges::copy(lots, words + kCallWords);
  return {plan.boxed()};
}

void read_plan(const TorchTensor& plan, Share& share) {
  const int64_t lot_words = plan.numel() - kCallWords;
  if (!plan.is_cpu() || lot_words < 0 || lot_words % kLotWords != 0) refuse("plan did not come from _ring_plan.");
  const auto* words = static_cast<const int64_t*>(plan.const_data_ptr());
  share.call = *reinterpret_cast<const ParsedCall*>(words);
  const auto* lots = reinterpret_cast<const Lot*>(words + kCallWords);
  share.lots.assign(lots, lots + lot_words / kLotWords);
}

std::string parameters_of_sequences(std::string_view side) {
  std::string parameters;
  for (const char* name : {"starts_in_half", "starts", "rows", "places", "chunk_lengths", "rank_lengths"}) {
    parameters += concatenate(", Tensor? ", name, "_", side);
  }
  return parameters;
}

Sequences take_sequences(StackReader& reader) {
  const auto next = [&] { return reader.take<OptionalTensor>(); };
  return {next(), next(), next(), next(), next(), next()};
}

std::string parameters_of_share() {
  return concatenate(
      "Tensor plan, int rank, int ranks, int most_waiting_bytes, Tensor q, Tensor k, Tensor v, Tensor? sinks, "
      "Tensor? alibi_slopes, Tensor? seed, Tensor? placements",
      parameters_of_sequences("q"), parameters_of_sequences("kv"));
}

/// Without what the plan holds.
Share take_share(StackReader& reader) {
  return {.call = {},
          .lots = {},
          .rank = reader.take<int64_t>(),
          .ranks = reader.take<int64_t>(),
          .most_waiting_bytes = reader.take<int64_t>(),
          .q = reader.take<TorchTensor>(),
          .k = reader.take<TorchTensor>(),
          .v = reader.take<TorchTensor>(),
          .sinks = reader.take<OptionalTensor>(),
          .alibi_slopes = reader.take<OptionalTensor>(),
          .seed = reader.take<OptionalTensor>(),
          .placements = reader.take<OptionalTensor>(),
          .queries = take_sequences(reader),
          .keys = take_sequences(reader)};
}

TorchTensor as_tensor(std::unique_ptr<Ring> ring) {
  constexpr int64_t kStride = 1;
  const auto end = [](void* address, void* /*context*/) { delete static_cast<Ring*>(address); };
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_from_blob(ring.release(), 1, &kRingBytes, &kStride, 0, aoti_torch_dtype_uint8(),
                                         aoti_torch_device_type_cpu(), -1, &handle, aoti_torch_layout_strided(),
                                         nullptr, 0, end, nullptr));
  return TorchTensor(handle);
}

/// Keeps a ring alive, and its device current.
class Held {
 public:
  explicit Held(TorchTensor tensor) : tensor_(std::move(tensor)), ring_(ring_in(tensor_)), current_(ring_->device()) {}

  Ring* operator->() const { return ring_; }
  const TorchTensor& tensor() const { return tensor_; }

 private:
  static Ring* ring_in(const TorchTensor& tensor) {
    if (!tensor.is_cpu() || tensor.numel() != kRingBytes) refuse("ring did not come from an operator that opens one.");
    return static_cast<Ring*>(tensor.mutable_data_ptr());
  }

  TorchTensor tensor_;
  Ring* ring_;
  CurrentDevice current_;
};

StableIValue sent_in(const std::optional<Transfer>& transfer) {
  return from(transfer ? OptionalTensor(transfer->sent) : std::nullopt);
}

StableIValue received_in(const std::optional<Transfer>& transfer) {
  return from(transfer ? OptionalTensor(transfer->received) : std::nullopt);
}

/// The ring, and its first keys' transfer.
Results<3> opened(std::unique_ptr<Ring> made) {
  const Held ring(as_tensor(std::move(made)));
  const std::optional<Transfer> keys = ring->next_keys();
  return {from(ring.tensor()), sent_in(keys), received_in(keys)};
}

Results<3> open_forward(Stack stack) {
  StackReader reader(stack);
  const auto plan = reader.take<TorchTensor>();
  Share share = take_share(reader);
  read_plan(plan, share);
  return opened(forward_ring(std::move(share)));
}

Results<3> open_backward(Stack stack) {
  StackReader reader(stack);
  const auto plan = reader.take<TorchTensor>();
  Share share = take_share(reader);
  const auto next = [&] { return reader.take<TorchTensor>(); };
  Saved saved{{next(), next(), next()}, next(), reader.take<OptionalTensor>()};
  const auto with_sinks = reader.take<bool>();
  read_plan(plan, share);
  return opened(backward_ring(std::move(share), std::move(saved), with_sinks));
}

/// Runs a lot. Returns one more transfer of keys, and that of this lot's gradients.
Results<4> advance(Stack stack) {
  const Held ring(StackReader(stack).take<TorchTensor>());
  const std::optional<Transfer> gradients = ring->run_lot();
  const std::optional<Transfer> keys = ring->next_keys();
  return {sent_in(keys), received_in(keys), sent_in(gradients), received_in(gradients)};
}

Results<4> results(Stack stack) {
  const Held ring(StackReader(stack).take<TorchTensor>());
  const auto [first, second, third, fourth] = ring->results();
  return {from(first), from(second), from(third), from(fourth)};
}

Results<1> results_by_head(Stack stack) {
  const Held ring(StackReader(stack).take<TorchTensor>());
  return {from(ring->results_by_head())};
}

/// The names that the general operators have for the next piece's tensors, those tensors, causal and window_right.
Results<4> next_piece(Stack stack) {
  const Held ring(StackReader(stack).take<TorchTensor>());
  const Piece piece = ring->next_piece();
  std::vector<std::string> names;
  Tensors tensors;
  const auto add = [&](const char* name, const OptionalTensor& tensor) {
    if (!tensor) return;
    names.emplace_back(name);
    tensors.push_back(*tensor);
  };
  add("q", piece.q);
  add("message", piece.message);
  add("placements", piece.placements);
  add("sinks", piece.sinks);
  add("cu_seqlens_q", piece.cu_seqlens_q);
  add("cu_seqlens_kv", piece.cu_seqlens_kv);
  add("lengths_q", piece.lengths_q);
  add("lengths_kv", piece.lengths_kv);
  if (const std::optional<Saved> saved = ring->saved_for(piece.span)) {
    add("out", saved->attended.out);
    add("lse", saved->attended.lse);
    add("statistics", saved->attended.statistics);
    add("grad_out", saved->grad_out);
    add("grad_lse", saved->grad_lse);
  }
  return {from(names), from(tensors), from(piece.causal), from(piece.window_right)};
}

Results<0> take(Stack stack) {
  StackReader reader(stack);
  auto tensor = reader.take<TorchTensor>();
  const auto results = reader.take<Tensors>();
  Held(std::move(tensor))->take(results);
  return {};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  constexpr std::string_view kOpened = ") -> (Tensor, Tensor?, Tensor?)";
  library.def(concatenate("_check_whole(", parameters_with("int ranks"), ") -> ()").c_str());
  library.def(concatenate("_ring_plan(", parameters_with("int[] lots"), ") -> Tensor").c_str());
  library.def(concatenate("_ring_open_forward(", parameters_of_share(), kOpened).c_str());
  library.def(concatenate("_ring_open_backward(", parameters_of_share(),
                          ", Tensor out, Tensor lse, Tensor statistics, Tensor grad_out, Tensor? grad_lse, "
                          "bool with_sinks",
                          kOpened)
                  .c_str());
  library.def("_ring_advance(Tensor ring) -> (Tensor?, Tensor?, Tensor?, Tensor?)");
  library.def("_ring_results(Tensor ring) -> (Tensor, Tensor, Tensor, Tensor)");
  library.def("_ring_results_by_head(Tensor ring) -> Tensor[]");
  library.def("_ring_next_piece(Tensor ring) -> (str[], Tensor[], bool, int)");
  library.def("_ring_take(Tensor ring, Tensor[] results) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("_check_whole", boxed<check_whole>);
  library.impl("_ring_plan", boxed<make_plan>);
  library.impl("_ring_open_forward", boxed<open_forward>);
  library.impl("_ring_open_backward", boxed<open_backward>);
  library.impl("_ring_advance", boxed<advance>);
  library.impl("_ring_results", boxed<results>);
  library.impl("_ring_results_by_head", boxed<results_by_head>);
  library.impl("_ring_next_piece", boxed<next_piece>);
  library.impl("_ring_take", boxed<take>);
}

}  // namespace clearhead::detail::binding::ring
