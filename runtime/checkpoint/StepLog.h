// A file of JSON objects, one a line, in the order of their "step".
#pragma once

#include "support/Files.h"

#include <filesystem>
#include <functional>
#include <mutex>
#include <string>

namespace neb {

/// Lines that a full disk refuses wait in memory and are written later. Any thread may call this.
class StepLog {
public:
  explicit StepLog(std::filesystem::path path) : path(std::move(path)) {}

  void append(std::string_view line);

  /// Drops the lines after `step`, and a line that a crash cut short.
  Status cutAfter(int64_t step);

  /// Succeeds once every line so far is on disk.
  Status sync();

  /// Visits the lines that were written, until `visit` returns false.
  void forEach(const std::function<bool(const std::string &)> &visit) const;

private:
  Status flush();
  tl::unexpected<Error> failure() const;

  std::filesystem::path path;
  std::mutex mutex;
  Descriptor file; ///< Opened by the first line, so that an unused log leaves no file.
  size_t writtenBytes = 0;
  std::string pending;
};

} // namespace neb
