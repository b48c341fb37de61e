// A profile in the JSON form that ui.perfetto.dev opens.
#pragma once

#include "support/Files.h"
#include "support/Units.h"

#include <chrono>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

namespace neb {

/// A long run takes no more memory. Any thread may record.
class Trace {
public:
  using Time = std::chrono::steady_clock::time_point;

  struct Span {
    std::string_view track;
    std::string_view category;
    std::string_view name;
    Time start, end;
  };
  using Figures = std::initializer_list<std::pair<const char *, int64_t>>;

  /// Streams every span to its file.
  static Result<std::unique_ptr<Trace>> create(const std::filesystem::path &path,
                                               std::string_view cloud);
  /// Keeps the first megabytes of spans, and writes them as soon as it has them all.
  Trace(std::filesystem::path path, std::string_view cloud);

  void record(const Span &span, Figures figures = {});

  /// A table of the time that each name of `category` took, the longest first.
  std::string totals(std::string_view category);

  /// Completes the file, or gives the first error met while writing it. Later spans are dropped.
  Status finish();

private:
  struct Total {
    Seconds time{};
    int64_t count = 0;
  };

  size_t trackId(std::string_view track);
  void flush();
  void complete();

  std::mutex mutex;
  std::filesystem::path path;
  std::optional<AtomicFile> stream;
  bool isComplete = false;
  Status status;
  std::string pending;
  std::map<std::string, size_t, std::less<>> tracks;
  std::map<std::string, std::map<std::string, Total>> totalsByCategory;
};

} // namespace neb
