#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace clearhead {

inline testing::AssertionResult mentions(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" does not mention \"" << part << '"';
}

/// Whether the action throws std::invalid_argument with `part` in its message.
template <class Action>
testing::AssertionResult refuses(const Action& action, std::string_view part) {
  try {
    action();
  } catch (const std::invalid_argument& error) {
    return mentions(error.what(), part);
  }
  return testing::AssertionFailure() << "nothing was refused";
}

}  // namespace clearhead
