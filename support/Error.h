// Errors as values, for all code that does not report through MLIR's diagnostics.
#pragma once

#include <fmt/core.h>
#include <tl/expected.hpp>

#include <string>
#include <utility>

namespace neb {

/// The exit status of every Nebula command.
enum class ExitStatus { Success = 0, Failure = 1, BadInput = 2, StoppedAndSaved = 75 };

/// The message says where, what and how to mend it, without a closing full stop.
struct Error {
  ExitStatus status = ExitStatus::Failure;
  std::string message;
};

template <typename T>
using Result = tl::expected<T, Error>;
using Status = Result<void>;

/// A fault in what the user gave us.
template <typename... Args>
tl::unexpected<Error> badInput(fmt::format_string<Args...> format, Args &&...args) {
  return tl::unexpected(
      Error{ExitStatus::BadInput, fmt::format(format, std::forward<Args>(args)...)});
}

/// Any other fault.
template <typename... Args>
tl::unexpected<Error> systemFailure(fmt::format_string<Args...> format, Args &&...args) {
  return tl::unexpected(
      Error{ExitStatus::Failure, fmt::format(format, std::forward<Args>(args)...)});
}

} // namespace neb

#define NEB_JOIN_TOKENS(a, b) a##b
#define NEB_JOIN(a, b) NEB_JOIN_TOKENS(a, b)

/// Returns the error of a `Status` or `Result` from the enclosing function.
#define NEB_TRY(expression)                                                                        \
  do {                                                                                             \
    if (auto nebStatus = (expression); !nebStatus)                                                 \
      return tl::unexpected(std::move(nebStatus.error()));                                         \
  } while (false)

/// As `NEB_TRY`, and keeps the value: `NEB_ASSIGN(Job job, readJob(path));`.
#define NEB_ASSIGN(target, expression)                                                             \
  auto NEB_JOIN(nebResult, __LINE__) = (expression);                                               \
  if (!NEB_JOIN(nebResult, __LINE__))                                                              \
    return tl::unexpected(std::move(NEB_JOIN(nebResult, __LINE__).error()));                       \
  target = std::move(*NEB_JOIN(nebResult, __LINE__))
