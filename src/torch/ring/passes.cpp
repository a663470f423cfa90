// What the ring's forward and its backward do with a piece.
#include <utility>

#include "torch/pass.hpp"
#include "torch/ring/columns.hpp"
#include "torch/ring/ring.hpp"
#include "torch/ring/slices.hpp"

namespace clearhead::detail::binding::ring {
namespace {

struct Message {
  Message(const TensorView& message, const TensorView& q)
      : keys("the message", message, 0, q.shape.back()),
        values("the message", message, q.shape.back(), message.shape.back() - q.shape.back()) {}

  Columns keys;
  Columns values;
};

/// Its bytes, and those up to where the next tensor may start.
int64_t room_for(const ResultSpec& spec) {
  int64_t bytes = size_of(spec.dtype());
  for (const int64_t size : spec.shape()) bytes *= size;
  return round_up<int64_t>(bytes, kWorkspaceAlignment);
}

class Forward final : public Ring {
 public:
  explicit Forward(Share share)
      : Ring(std::move(share)), outputs_(order_of(share_.queries), value_columns(), share_.most_waiting_bytes) {}

  std::optional<Saved> saved_for(Span /*span*/) override { return std::nullopt; }

  std::array<TorchTensor, 4> results() override {
    const auto [out, lse, statistics] = outputs_.merged(share_.q, Span::both);
    const std::array<int64_t, 2> shape{2, statistics.numel() / 2};  // as exported programs have it
    return {out, lse, allocate("max_logit", nothing(), device()), reshaped(statistics, shape)};
  }

 private:
  void run(const Piece& piece) override {
    Arguments arguments = arguments_of(piece);
    const Message message(arguments.k, arguments.q);
    arguments.k = message.keys.view();
    arguments.v = message.values.view();
    Pass pass("forward", arguments, share_.call.policy, share_.call.usage);

    // One allocation takes a third of the host time of three.
    const ResultSpec out = out_spec(arguments);
    const ResultSpec lse = lse_spec(pass.params());
    const int64_t lse_at = room_for(out);
    const int64_t statistics_at = lse_at + room_for(lse);
    const int64_t bytes = statistics_at + room_for(statistics_spec(pass.params()));
    TorchTensor memory = allocate("out", {DType::int32, std::array{bytes / size_of(DType::int32)}}, device());
    auto* base = static_cast<std::byte*>(memory.mutable_data_ptr());
    OutputViews outputs{out.view(base, device()), lse.view(base + lse_at, device()), base + statistics_at, {}};
    if (share_.call.usage.max_logit) {
      by_head_.push_back(allocate("max_logit", max_logit_spec(pass.params()), device()));
      outputs.max_logit = view_of("max_logit", by_head_.back());
    }
    const ForwardTensors tensors = validate_forward(arguments, pass.params(), outputs);
    pass.run(tensors);
    outputs_.add(share_.q, {tensors, piece.span}, std::move(memory));
  }

  void keep(const Piece& piece, const Tensors& results) override {
    outputs_.add(share_.q, piece.span, {results.at(0), results.at(1), results.at(2)});
    if (share_.call.usage.max_logit) by_head_.push_back(results.at(3));
  }

  std::optional<Transfer> end_lot() override { return std::nullopt; }

  Outputs outputs_;
};

class Backward final : public Ring {
 public:
  Backward(Share share, Saved saved, bool with_sinks)
      : Ring(std::move(share)),
        saved_{std::nullopt, std::nullopt, std::move(saved)},
        with_sinks_(with_sinks),
        grad_q_(order_of(share_.queries), share_.most_waiting_bytes),
        grad_keys_(order_of(share_.keys), share_.most_waiting_bytes) {}

  std::optional<Saved> saved_for(Span span) override { return saved(span); }

  std::array<TorchTensor, 4> results() override {
    take_in(0);
    const auto total = [&](std::string_view name, const TorchTensor& input, const Gradients& parts, int64_t column) {
      TorchTensor gradient = allocate(name, gradient_spec(view_of(name, input)), device());
      parts.sum_into(view_of(name, gradient), column);
      return gradient;
    };
    return {total("q's gradient", share_.q, grad_q_, 0), total("k's gradient", share_.k, grad_keys_, 0),
            total("v's gradient", share_.v, grad_keys_, share_.k.size(share_.k.dim() - 1)),
            allocate("the sinks' gradient", {view_of("q", share_.q).dtype, nothing().shape()}, device())};
  }

 private:
  struct Returning {
    TorchTensor messages;
    int64_t spans;
  };

  const Saved& saved(Span span) {
    std::optional<Saved>& part = saved_[static_cast<int>(span)];
    if (!part) part = half_of(saved(Span::both), span);
    return *part;
  }

  Saved half_of(const Saved& whole, Span span) {
    Outputs outputs(order_of(share_.queries), value_columns(), share_.most_waiting_bytes);
    outputs.add(share_.q, Span::both, whole.attended);
    Saved half{outputs.merged(queries(span), span), cut(share_.queries, "grad_out", whole.grad_out, token_axis(), span),
               std::nullopt};
    if (const OptionalTensor& grad_lse = whole.grad_lse) {
      const int last = static_cast<int>(grad_lse->dim()) - 1;
      half.grad_lse = contiguous("grad_lse", cut(share_.queries, "grad_lse", *grad_lse, last, span));
    }
    return half;
  }

  // Keeping them may allocate, so the pass has freed its workspace by then.
  void run(const Piece& piece) override { keep(piece, gradients_of(piece)); }

  Tensors gradients_of(const Piece& piece) {
    const auto& [attended, grad_out, grad_lse] = saved(piece.span);
    Arguments arguments = arguments_of(piece);
    const Message message(arguments.k, arguments.q);
    const ResultSpec message_spec(arguments.k.dtype, arguments.k.shape);
    arguments.k = message.keys.view();
    arguments.v = message.values.view();
    Pass pass("backward", arguments, share_.call.policy, share_.call.usage);
    const TensorView statistics = view_of("statistics", attended.statistics);
    check_contiguous("statistics", statistics, statistics_spec(pass.params()), device());
    const OutputViews outputs{view_of("out", attended.out), view_of("lse", attended.lse), statistics.data, {}};

    Tensors results{allocate("q's gradient", gradient_spec(arguments.q), device()),
                    allocate("the keys' and values' gradients", message_spec, device())};
    const Message parts(message_spec.view(results[1].mutable_data_ptr(), device()), arguments.q);
    GradientViews gradients{.grad_out = view_of("grad_out", grad_out),
                            .grad_lse = view_of("grad_lse", grad_lse),
                            .grad_q = view_of("q's gradient", results[0]),
                            .grad_k = parts.keys.view(),
                            .grad_v = parts.values.view(),
                            .grad_bias = {},
                            .grad_sinks = {}};
    if (with_sinks_ && arguments.sinks) {
      results.push_back(allocate("the sinks' gradient", gradient_spec(*arguments.sinks), device()));
      gradients.grad_sinks = view_of("the sinks' gradient", results.back());
    }
    pass.run(validate_backward(arguments, pass.params(), outputs, gradients));
    return results;
  }

  void keep(const Piece& piece, const Tensors& results) override {
    grad_q_.add(piece.span, results.at(0));
    if (lot().distance == 0) {
      grad_keys_.add(piece.key_span, results.at(1));
    } else {
      leaving_[static_cast<int>(piece.key_span)].push_back(results.at(1));
    }
    if (with_sinks_ && piece.sinks) by_head_.push_back(results.at(2));
  }

  std::optional<Transfer> end_lot() override {
    take_in(1);
    if (lot().distance == 0) return std::nullopt;
    returning_.push_back({allocate_messages(lot().sent), lot().sent});
    return Transfer{leaving(), returning_.back().messages};
  }

  /// The gradients of this lot's keys and values.
  TorchTensor leaving() {
    const std::array<Tensors, 3> parts = std::exchange(leaving_, {});
    const int64_t spans = lot().received;
    for (const Span span : kSpans) {
      const Tensors& of_span = parts[static_cast<int>(span)];
      if (spans == set_of(span) && of_span.size() == 1) return of_span.front();
    }
    TorchTensor messages = allocate_messages(spans);
    for (const Span span : kSpans) {
      if ((spans & set_of(span)) == 0) continue;
      const TorchTensor total = message_in(messages, spans, span);
      write_sum(parts[static_cast<int>(span)], view_of("the message", total), share_.call.arguments.layout);
    }
    return messages;
  }

  void take_in(size_t still_on_their_way) {
    while (returning_.size() > still_on_their_way) {
      const auto [messages, spans] = returning_.front();
      returning_.erase(returning_.begin());
      for (const Span span : kSpans) {
        if ((spans & set_of(span)) != 0) grad_keys_.add(span, message_in(messages, spans, span));
      }
    }
  }

  std::array<std::optional<Saved>, 3> saved_;  // by span
  bool with_sinks_;
  Gradients grad_q_;
  Gradients grad_keys_;
  std::array<Tensors, 3> leaving_;  // by span of keys
  std::vector<Returning> returning_;
};

}  // namespace

std::unique_ptr<Ring> forward_ring(Share share) {
  return std::make_unique<Forward>(std::move(share));
}

std::unique_ptr<Ring> backward_ring(Share share, Saved saved, bool with_sinks) {
  TorchTensor& statistics = saved.attended.statistics;
  statistics = reshaped(contiguous("statistics", statistics), std::array{statistics.numel()});
  if (saved.grad_lse) saved.grad_lse = contiguous("grad_lse", *saved.grad_lse);
  return std::make_unique<Backward>(std::move(share), std::move(saved), with_sinks);
}

}  // namespace clearhead::detail::binding::ring
