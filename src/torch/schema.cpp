#include "torch/schema.hpp"

#include <vector>

#include "core/dropout.hpp"
#include "core/validate.hpp"

namespace clearhead::detail::binding {
namespace {

using torch::stable::detail::from;

/// A type and a value as schemas write them. Python reads the values too.
struct Spelling {
  std::string type;
  std::string value;
};

// clang-format off
Spelling spell(const TensorView& /*value*/) { return {"Tensor", "None"}; }
Spelling spell(bool value) { return {"bool", value ? "True" : "False"}; }
Spelling spell(int64_t value) { return {"SymInt", std::to_string(value)}; }
Spelling spell(double value) { return {"float", std::to_string(value)}; }
Spelling spell(std::string_view value) { return {"str", concatenate("'", value, "'")}; }
Spelling spell(Layout value) { return spell(name_of(value)); }
Spelling spell(Align value) { return spell(name_of(value)); }
// clang-format on

template <class T>
Spelling spell(const std::optional<T>& value) {
  return {spell(T{}).type + "?", value ? spell(*value).value : "None"};
}

struct Row {
  std::string name;
  Spelling spelling;
  std::string role;
};

std::vector<Row> rows() {
#define CLEARHEAD_AS_ROW(name, Type, initial, role) {#name, spell([]() -> Type { return initial; }()), #role},
  return {CLEARHEAD_ARGUMENTS(CLEARHEAD_AS_ROW, CLEARHEAD_AS_ROW)};
}

/// Moves the operator's own arguments behind the table's.
Stack in_table_order(Stack stack) {
  constexpr ptrdiff_t kLater = kArgumentCount - kFirstReleaseArguments;
  std::rotate(stack.begin() + kFirstReleaseArguments, stack.end() - kLater, stack.end());
  return stack;
}

/// From the carried form of an argument to the core's.
class Converter {
 public:
  explicit Converter(std::optional<Device> pretend) : pretend_(pretend) {}

  void operator()(std::string_view name, const TorchTensor& given, TensorView& view) {
    view = pretend_ ? pretended_view_of(name, given, *pretend_, views_++) : view_of(name, given);
  }
  void operator()(std::string_view name, const OptionalTensor& given, OptionalView& view) {
    if (given) (*this)(name, *given, view.emplace());
  }
  void operator()(std::string_view /*name*/, const std::string& given, Layout& layout) { layout = parse_layout(given); }
  void operator()(std::string_view /*name*/, const std::string& given, Align& align) { align = parse_align(given); }
  template <class T>
  void operator()(std::string_view /*name*/, const T& given, T& value) {
    value = given;
  }

 private:
  std::optional<Device> pretend_;
  int views_ = 0;
};

Results<4> describe_table(Stack /*stack*/) {
  std::vector<std::string> names;
  std::vector<std::string> types;
  std::vector<std::string> defaults;
  std::vector<std::string> roles;
  for (const Row& row : rows()) {
    names.push_back(row.name);
    types.push_back(row.spelling.type);
    defaults.push_back(row.spelling.value);
    roles.push_back(row.role);
  }
  return {from(names), from(types), from(defaults), from(roles)};
}

Results<1> describe_parameters(Stack stack) {
  StackReader reader(stack);
  std::string own(reader.take<bool>() ? kBackwardParameters : "");
  const auto more = reader.take<std::string>();
  own += (own.empty() || more.empty() ? "" : ", ") + more;
  return {from(parameters_with(own))};
}

}  // namespace

std::string parameters_with(std::string_view own) {
  std::string parameters;
  size_t count = 0;
  for (const Row& row : rows()) {
    parameters += concatenate(count == 0 ? "" : ", ", row.spelling.type, " ", row.name);
    if (++count > kFirstReleaseArguments) parameters += "=" + row.spelling.value;
    if (count == kFirstReleaseArguments && !own.empty()) parameters += concatenate(", ", own);
  }
  return parameters;
}

Inputs::Inputs(Stack arguments) : stack(in_table_order(arguments)) {}

ParsedCall Inputs::parse(std::optional<Device> pretend) const {
  ParsedCall call{{}, Policy::of_environment(), {.compiled = compiled, .max_logit = with_max_logit}};
  call.policy.apply(policy);
  if (backend) call.policy.set("backend", *backend);
  Converter convert(pretend);
#define CLEARHEAD_AS_CONVERTED(name, Type, initial, role) convert(#name, name, call.arguments.name);
  CLEARHEAD_ARGUMENTS(CLEARHEAD_AS_CONVERTED, CLEARHEAD_LEFT_OUT)
  // Only the rule for vmap passes this offset. `attention` refuses it.
  if (OptionalView& list = call.arguments.seed; sequence_offset == kListedSequences && list && list->is(DType::int64)) {
    list->foreign_dtype = kSeedList;
  }
  return call;
}

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def("_table() -> (str[], str[], str[], str[])");
  library.def("_parameters(bool of_backward, str more) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("_table", boxed<describe_table>);
  library.impl("_parameters", boxed<describe_parameters>);
}

}  // namespace clearhead::detail::binding
