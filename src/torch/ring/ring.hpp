// One rank's side of one pass of ring attention: its pieces, and what travels between them. The caller makes the
// transfers. python/clearhead/parallel/_ring.py has the method, and _schedule.py decides which pieces there are.
#pragma once

#include <memory>
#include <vector>

#include "torch/ring/partials.hpp"
#include "torch/schema.hpp"

namespace clearhead::detail::binding::ring {

/// The pieces that run between two waits, as a row of the schedule. A set of spans has the bit `span` for each, and a
/// set of pieces the bit `3 * key span + query span`.
struct Lot {
  int64_t distance;  // their keys come from this many ranks back
  int64_t pieces;
  int64_t pieces_with_sinks;
  int64_t received;  // the spans that this rank needs of rank - distance
  int64_t sent;      // the spans that rank + distance needs of this one
};

inline constexpr std::array kSpans{Span::front, Span::back, Span::both};

constexpr int64_t set_of(Span span) {
  return int64_t{1} << static_cast<int>(span);
}

/// The message of one span among those of a set, which travel as one tensor.
TorchTensor message_in(const TorchTensor& messages, int64_t spans, Span span);

/// The queries' or the keys' sequences. Dense ones without lengths need none of these.
struct Sequences {
  OptionalTensor starts_in_half;  // of packed sequences
  OptionalTensor starts;
  OptionalTensor rows;           // the front half's and then the back half's
  OptionalTensor places;         // the inverse of that
  OptionalTensor chunk_lengths;  // [2P, sequences]
  OptionalTensor rank_lengths;   // [P or more, sequences]
};

/// This rank's share of the problem.
struct Share {
  ParsedCall call;  // without tensors
  std::vector<Lot> lots;
  int64_t rank;
  int64_t ranks;
  int64_t most_waiting_bytes;
  TorchTensor q;
  TorchTensor k;
  TorchTensor v;
  OptionalTensor sinks;
  OptionalTensor alibi_slopes;
  OptionalTensor seed;
  OptionalTensor placements;  // [this rank's half, key chunk, sequence, 3]; absent where no position matters
  Sequences queries;
  Sequences keys;
};

/// A span of this rank's queries over a span of some rank's keys.
struct Piece {
  Span span;
  Span key_span;
  TorchTensor q;
  TorchTensor message;  // each row has a key and then its value
  TorchTensor placements;
  OptionalTensor sinks;
  OptionalTensor cu_seqlens_q;
  OptionalTensor cu_seqlens_kv;
  OptionalTensor lengths_q;
  OptionalTensor lengths_kv;
  bool causal;
  int64_t window_right;
};

/// What a backward takes beside its forward's arguments.
struct Saved {
  Attended attended;
  TorchTensor grad_out;
  OptionalTensor grad_lse;
};

/// Both are contiguous.
struct Transfer {
  TorchTensor sent;
  TorchTensor received;
};

using Tensors = std::vector<TorchTensor>;

/// The caller keeps the ring's device current.
class Ring {
 public:
  /// Refuses what the whole problem would be refused for, on every rank alike.
  explicit Ring(Share share);
  virtual ~Ring() = default;

  Device device() const { return device_; }

  /// For the next lot that needs another rank's keys, if any is left. It must have ended before that lot runs.
  std::optional<Transfer> next_keys();

  /// Runs the pieces that this lot has left, and goes on to the next. A backward over another rank's keys returns
  /// their gradients' way home, which must have ended before the lot after the next one, or the results.
  std::optional<Transfer> run_lot();

  /// For a caller that runs this lot's pieces by itself, and then calls `run_lot`. It gives `take` each one's out, lse,
  /// statistics and max_logit, or its gradients of q, the message and the sinks.
  Piece next_piece();
  virtual std::optional<Saved> saved_for(Span span) = 0;
  void take(const Tensors& results);

  /// Out, lse, max_logit and the statistics, or the gradients of q, k, v and the sinks. Those by head are empty.
  virtual std::array<TorchTensor, 4> results() = 0;

  /// The pieces' max_logits, or their gradients of the sinks.
  const Tensors& results_by_head() const { return by_head_; }

 protected:
  /// The piece as the runtime takes it, with the whole message as k.
  Arguments arguments_of(const Piece& piece) const;
  const Lot& lot() const;
  TorchTensor queries(Span span);
  TorchTensor cut(const Sequences& sequences, std::string_view name, const TorchTensor& tensor, int axis,
                  Span span) const;
  int token_axis() const;
  int64_t value_columns() const { return common_.v.shape.back(); }
  TokenOrder order_of(const Sequences& sequences) const { return {share_.call.arguments.layout, sequences.places}; }

  /// For messages of these spans, one after the other.
  TorchTensor allocate_messages(int64_t spans) const;

  virtual void run(const Piece& piece) = 0;
  virtual void keep(const Piece& piece, const Tensors& results) = 0;
  virtual std::optional<Transfer> end_lot() = 0;

  Share share_;
  Tensors by_head_;

 private:
  TorchTensor side_by_side() const;
  TorchTensor own_message(Span span);
  TorchTensor own_messages(int64_t spans);
  OptionalTensor lengths_of(const Sequences& sequences, int64_t rank, Span span) const;
  int64_t chunk_of(int64_t rank, Span half) const;
  TorchTensor placements_of(Span span, int64_t source, Span key_span);
  int64_t pieces_left() const { return lot().pieces & ~pieces_done_; }
  void mark_piece_done();

  Device device_;
  int batch_ = 0;
  Arguments common_;                           // what all pieces share
  OptionalTensor zero_placements_;             // align both sides at their start, and say that other keys exist
  std::array<OptionalTensor, 3> queries_;      // by span
  std::array<OptionalTensor, 3> own_;          // by span
  std::array<OptionalTensor, 8> own_as_sent_;  // by set of spans
  Tensors visitors_;                           // keys that have arrived or are on their way
  size_t lot_ = 0;
  size_t lots_sent_ = 0;
  int64_t pieces_done_ = 0;
};

std::unique_ptr<Ring> forward_ring(Share share);
std::unique_ptr<Ring> backward_ring(Share share, Saved saved, bool with_sinks);

/// Judges the problem of which q, k and v hold one rank's share of the tokens.
Params validate_whole(Arguments arguments, int64_t ranks);

}  // namespace clearhead::detail::binding::ring
