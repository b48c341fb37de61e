#pragma once

#include "test/sim/ToyJob.h"

#include <gtest/gtest.h>

namespace neb {

using sim::must;

/// Whether `result` blames the user's input, in words that include `part`.
template <typename T>
testing::AssertionResult isRefused(const Result<T> &result, std::string_view part) {
  if (result)
    return testing::AssertionFailure() << "it succeeded";
  const Error &error = result.error();
  if (error.status != ExitStatus::BadInput || error.message.find(part) == std::string::npos)
    return testing::AssertionFailure() << "status " << int(error.status) << ": " << error.message;
  return testing::AssertionSuccess();
}

} // namespace neb
