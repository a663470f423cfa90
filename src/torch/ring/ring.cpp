#include "torch/ring/ring.hpp"

#include <bit>

#include "core/validate.hpp"
#include "core/views.hpp"
#include "runtime/transfers.hpp"
#include "torch/ring/slices.hpp"

namespace clearhead::detail::binding::ring {
namespace {

constexpr int64_t kTwoHalves = set_of(Span::front) | set_of(Span::back);

int64_t lowest_of(int64_t set) {
  return set & -set;
}

int number_of(int64_t only) {
  return std::countr_zero(static_cast<uint64_t>(only));
}

const OptionalTensor& starts_of(const Sequences& sequences, Span span) {
  return span == Span::both ? sequences.starts : sequences.starts_in_half;
}

}  // namespace

Params validate_whole(Arguments arguments, int64_t ranks) {
  static constexpr std::array<int64_t, 4> kBroadcast{};
  const auto widen = [&](std::string_view name, TensorView& share, std::array<int64_t, 4>& shape) {
    check_rank(name, share.shape, arguments.layout);
    std::ranges::copy(share.shape, shape.begin());
    shape[axes_of(arguments.layout).rows] *= ranks;
    share.shape = Sizes(shape).first(share.shape.size());
    share.strides = Sizes(kBroadcast).first(share.shape.size());
  };
  std::array<std::array<int64_t, 4>, 3> shapes{};
  widen("q", arguments.q, shapes[0]);
  widen("k", arguments.k, shapes[1]);
  widen("v", arguments.v, shapes[2]);
  const Params params = validate(arguments);
  runtime::inspect_cpu_lengths(arguments, params);
  return params;
}

TorchTensor message_in(const TorchTensor& messages, int64_t spans, Span span) {
  if (spans != kTwoHalves) return messages;
  const int64_t half = messages.size(0) / 2;
  return narrowed(messages, 0, span == Span::front ? 0 : half, half);
}

Ring::Ring(Share share) : share_(std::move(share)), common_(share_.call.arguments) {
  common_.q = view_of("q", share_.q);
  common_.k = view_of("k", share_.k);
  common_.v = view_of("v", share_.v);
  common_.sinks = view_of("sinks", share_.sinks);
  common_.cu_seqlens_q = view_of("cu_seqlens_q", share_.queries.starts);
  common_.cu_seqlens_kv = view_of("cu_seqlens_kv", share_.keys.starts);
  common_.alibi_slopes = view_of("alibi_slopes", share_.alibi_slopes);
  common_.seed = view_of("seed", share_.seed);
  device_ = common_.q.device;
  batch_ = validate_whole(common_, share_.ranks).batch;
  common_.training = true;  // only then does a forward save what rounding took
}

int Ring::token_axis() const {
  return axes_of(common_.layout).rows;
}

const Lot& Ring::lot() const {
  if (lot_ == share_.lots.size()) refuse("the ring has run all its ", lot_, " lots. Ask for its results.");
  return share_.lots[lot_];
}

TorchTensor Ring::cut(const Sequences& sequences, std::string_view name, const TorchTensor& tensor, int axis,
                      Span span) const {
  if (span == Span::both) return tensor;
  const int64_t half = tensor.size(axis) / 2;
  const int64_t first = span == Span::front ? 0 : half;
  if (!sequences.rows) return narrowed(tensor, axis, first, half);
  return selected(name, tensor, axis, narrowed(*sequences.rows, 0, first, half));
}

TorchTensor Ring::queries(Span span) {
  OptionalTensor& q = queries_[static_cast<int>(span)];
  if (!q) q = cut(share_.queries, "half of q", share_.q, token_axis(), span);
  return *q;
}

TorchTensor Ring::allocate_messages(int64_t spans) const {
  constexpr std::string_view kName = "a message of the ring";
  const TensorView& k = common_.k;
  if (spans == 0) return allocate(kName, {k.dtype, std::array<int64_t, 1>{0}}, device_);
  std::array<int64_t, 4> shape{};
  std::ranges::copy(k.shape, shape.begin());
  shape[k.rank() - 1] += value_columns();
  if (spans != set_of(Span::both)) shape[token_axis()] /= 2;
  if (spans == kTwoHalves) shape[0] *= 2;
  return allocate(kName, {k.dtype, Sizes(shape).first(k.shape.size())}, device_);
}

TorchTensor Ring::side_by_side() const {
  TorchTensor message = allocate_messages(set_of(Span::both));
  const int last = common_.k.rank() - 1;
  int64_t first = 0;
  for (const TorchTensor& input : {share_.k, share_.v}) {
    const TorchTensor columns = narrowed(message, last, first, input.size(last));
    if (input.stride(last) == 1) {
      write_sum({&input, 1}, view_of("the message", columns), common_.layout);
    } else {
      copy(input, columns);
    }
    first += input.size(last);
  }
  return message;
}

TorchTensor Ring::own_message(Span span) {
  OptionalTensor& whole = own_[static_cast<int>(Span::both)];
  if (!whole) whole = side_by_side();
  OptionalTensor& message = own_[static_cast<int>(span)];
  if (!message) message = cut(share_.keys, "half of the keys and values", *whole, token_axis(), span);
  return *message;
}

TorchTensor Ring::own_messages(int64_t spans) {
  OptionalTensor& messages = own_as_sent_.at(spans);
  if (messages) return *messages;
  if (spans != 0 && spans != kTwoHalves) {
    return *(messages = contiguous("a message of the ring", own_message(kSpans.at(number_of(spans)))));
  }
  messages = allocate_messages(spans);
  for (const Span span : kSpans) {
    if ((spans & set_of(span)) != 0) copy(own_message(span), message_in(*messages, spans, span));
  }
  return *messages;
}

std::optional<Transfer> Ring::next_keys() {
  while (lots_sent_ < share_.lots.size()) {
    const Lot& lot = share_.lots[lots_sent_++];
    if (lot.distance == 0) continue;
    return Transfer{own_messages(lot.sent), visitors_.emplace_back(allocate_messages(lot.received))};
  }
  return std::nullopt;
}

int64_t Ring::chunk_of(int64_t rank, Span half) const {
  return half == Span::front ? rank : 2 * share_.ranks - 1 - rank;
}

OptionalTensor Ring::lengths_of(const Sequences& sequences, int64_t rank, Span span) const {
  const OptionalTensor& table = span == Span::both ? sequences.rank_lengths : sequences.chunk_lengths;
  if (!table) return std::nullopt;
  return entry_of(*table, span == Span::both ? rank : chunk_of(rank, span));
}

TorchTensor Ring::placements_of(Span span, int64_t source, Span key_span) {
  if (share_.placements) {
    return entry_of(entry_of(*share_.placements, static_cast<int>(span)), chunk_of(source, key_span));
  }
  if (!zero_placements_) {
    zero_placements_ = allocate("the placements", {DType::int32, std::array<int64_t, 2>{batch_, 3}}, device_);
    write_zeros(view_of("the placements", *zero_placements_));
  }
  return *zero_placements_;
}

Piece Ring::next_piece() {
  const Lot& lot = this->lot();
  const int64_t next = lowest_of(pieces_left());
  if (next == 0) refuse("this lot of the ring has no piece left. Advance to the next.");
  const Span span = kSpans.at(number_of(next) % 3);
  const Span key_span = kSpans.at(number_of(next) / 3);
  const int64_t source = (share_.rank + share_.ranks - lot.distance) % share_.ranks;
  Piece piece{
      .span = span,
      .key_span = key_span,
      .q = queries(span),
      .message = lot.distance == 0 ? own_message(key_span) : message_in(visitors_.at(0), lot.received, key_span),
      .placements = placements_of(span, source, key_span),
      .sinks = (lot.pieces_with_sinks & next) != 0 ? share_.sinks : std::nullopt,
      .cu_seqlens_q = starts_of(share_.queries, span),
      .cu_seqlens_kv = starts_of(share_.keys, key_span),
      .lengths_q = lengths_of(share_.queries, share_.rank, span),
      .lengths_kv = lengths_of(share_.keys, source, key_span),
      .causal = common_.causal,
      .window_right = common_.window_right};
  if (!share_.placements) {  // another rank sends only keys that all these queries see
    piece.causal = lot.distance == 0 && (common_.causal || common_.window_right == 0);
    piece.window_right = -1;
  }
  return piece;
}

Arguments Ring::arguments_of(const Piece& piece) const {
  Arguments arguments = common_;
  arguments.q = view_of("q", piece.q);
  arguments.k = view_of("the message", piece.message);
  arguments.placements = view_of("placements", piece.placements);
  arguments.sinks = view_of("sinks", piece.sinks);
  arguments.cu_seqlens_q = view_of("cu_seqlens_q", piece.cu_seqlens_q);
  arguments.cu_seqlens_kv = view_of("cu_seqlens_kv", piece.cu_seqlens_kv);
  arguments.lengths_q = view_of("lengths_q", piece.lengths_q);
  arguments.lengths_kv = view_of("lengths_kv", piece.lengths_kv);
  arguments.causal = piece.causal;
  arguments.window_right = piece.window_right;
  return arguments;
}

void Ring::mark_piece_done() {
  pieces_done_ |= lowest_of(pieces_left());
}

void Ring::take(const Tensors& results) {
  keep(next_piece(), results);
  mark_piece_done();
}

std::optional<Transfer> Ring::run_lot() {
  while (pieces_left() != 0) {
    run(next_piece());
    mark_piece_done();
  }
  if (lot().distance != 0) visitors_.erase(visitors_.begin());
  std::optional<Transfer> homeward = end_lot();
  ++lot_;
  pieces_done_ = 0;
  return homeward;
}

}  // namespace clearhead::detail::binding::ring
