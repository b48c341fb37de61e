// Typed access to the tables of a job file.
//
// Reading a key declares it: the same call gives its type, range and default, makes it a candidate
// for "did you mean", and records its final value for `neb-compile --print-job`.
#pragma once

#include "frontends/job/Document.h"

#include <initializer_list>
#include <limits>
#include <optional>
#include <vector>

namespace neb::job {

/// The place of `key`, or else of the nearest table around it that the user wrote.
std::string locate(const Locations &locations, std::string_view key);

/// What the tables of one document share. After a fault, reads go on and return defaults.
struct Reading {
  const Document &document;
  Json resolved = Json::object();
  std::optional<Error> firstError;
  /// A misspelt key often explains other faults, such as a missing one, so it is reported first.
  std::optional<Error> firstUnknownKey;
};

struct Interval {
  double least = 0;
  double most = std::numeric_limits<double>::max();
  bool excludesLeast = false;
  bool excludesMost = false;

  bool contains(double value) const;
  std::string describe() const;
};

constexpr Interval kNonNegative;
constexpr Interval kPositive{.excludesLeast = true};
constexpr Interval kBelowOne{.most = 1, .excludesMost = true};
constexpr Interval kFraction{.most = 1, .excludesLeast = true, .excludesMost = true};

/// Reports the keys that nobody read when it goes out of scope.
class Table {
public:
  static constexpr int64_t kLargestCount = std::numeric_limits<int32_t>::max();

  explicit Table(Reading &reading) : Table(reading, &reading.document.root, "") {}
  Table(const Table &) = delete;
  ~Table();

  bool has(std::string_view name) const { return values->contains(name); }
  /// The value as written, or null if there is none.
  const Json *raw(std::string_view name);

  Table table(std::string_view name);
  /// The length of a list of tables such as `[[cloud]]`.
  size_t entries(std::string_view name);
  Table entry(std::string_view name, size_t index);

  std::optional<std::string> text(std::string_view name);
  /// A single text stands for a list of one.
  std::vector<std::string> texts(std::string_view name);
  bool flag(std::string_view name, bool fallback);
  std::optional<int64_t> integer(std::string_view name, int64_t least,
                                 int64_t most = kLargestCount);
  std::vector<int64_t> integers(std::string_view name, int64_t least);
  std::optional<double> number(std::string_view name, Interval range);
  /// The position of the value among `options`.
  std::optional<size_t> choice(std::string_view name, const std::vector<std::string_view> &options);
  /// As `choice`, for an enumeration in the order of `options`. The first is the default.
  template <typename Enum>
  Enum choiceOrFirst(std::string_view name, std::initializer_list<std::string_view> options) {
    size_t index = choice(name, options).value_or(0);
    record(name, options.begin()[index]);
    return static_cast<Enum>(index);
  }

  int64_t integerOr(std::string_view name, int64_t fallback, int64_t least,
                    int64_t most = kLargestCount);
  double numberOr(std::string_view name, double fallback, Interval range);
  std::string textOr(std::string_view name, std::string_view fallback);

  /// Replaces what `--print-job` shows for a key.
  void record(std::string_view name, Json value);
  std::string keyOf(std::string_view name) const;
  /// Reports `message` at the place of the key.
  void fail(std::string_view name, const std::string &message);
  /// Reports that the key's value is not `expected`.
  void reject(std::string_view name, std::string_view expected, std::string_view hint = "");

private:
  Table(Reading &reading, const Json *values, std::string key);

  Reading &reading;
  const Json *values;
  std::string key;
  std::vector<std::string> declared;
};

} // namespace neb::job
