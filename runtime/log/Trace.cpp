#include "runtime/log/Trace.h"

#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace neb {
namespace {

constexpr size_t kFlushBytes = size_t{1} << 20;
constexpr size_t kExcerptBytes = size_t{2} << 20;

std::string jsonString(std::string_view text) {
  std::string result = "\"";
  for (char letter : text) {
    if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ')
      result += fmt::format("\\u{:04x}", int(letter));
    else
      result += letter;
  }
  return result + '"';
}

std::string naming(const char *what, size_t track, std::string_view name) {
  return fmt::format(R"({{"ph":"M","pid":{},"tid":{},"name":"{}","args":{{"name":{}}}}})", getpid(),
                     track, what, jsonString(name));
}

double microseconds(Seconds time) { return time.count() * 1e6; }

} // namespace

Result<std::unique_ptr<Trace>> Trace::create(const std::filesystem::path &path,
                                             std::string_view cloud) {
  auto trace = std::make_unique<Trace>(path, cloud);
  NEB_ASSIGN(AtomicFile file, AtomicFile::create(path));
  trace->stream.emplace(std::move(file));
  return trace;
}

Trace::Trace(std::filesystem::path path, std::string_view cloud)
    : path(std::move(path)), pending("{\"traceEvents\":[\n" + naming("process_name", 0, cloud)) {}

size_t Trace::trackId(std::string_view track) {
  auto [entry, isNew] = tracks.emplace(track, tracks.size() + 1);
  if (isNew)
    pending += ",\n" + naming("thread_name", entry->second, track);
  return entry->second;
}

void Trace::record(const Span &span, Figures figures) {
  std::scoped_lock lock(mutex);
  if (isComplete)
    return;
  std::string arguments;
  for (auto [name, value] : figures)
    arguments += fmt::format(R"({}"{}":{})", arguments.empty() ? "" : ",", name, value);
  size_t track = trackId(span.track);
  // Times count from the machine's start, so the traces of its clouds line up.
  pending += ",\n" + fmt::format(R"({{"ph":"X","pid":{},"tid":{},"cat":{},"name":{},)"
                                 R"("ts":{:.3f},"dur":{:.3f},"args":{{{}}}}})",
                                 getpid(), track, jsonString(span.category), jsonString(span.name),
                                 microseconds(span.start.time_since_epoch()),
                                 microseconds(span.end - span.start), arguments);
  Total &total = totalsByCategory[std::string(span.category)][std::string(span.name)];
  total.time += span.end - span.start;
  ++total.count;
  if (stream && pending.size() >= kFlushBytes)
    flush();
  else if (pending.size() >= kExcerptBytes)
    complete();
}

std::string Trace::totals(std::string_view category) {
  std::scoped_lock lock(mutex);
  const auto &byName = totalsByCategory[std::string(category)];
  std::vector<std::pair<std::string, Total>> rows(byName.begin(), byName.end());
  std::ranges::sort(rows, std::greater(), [](const auto &row) { return row.second.time; });
  Seconds sum{};
  for (const auto &[name, total] : rows)
    sum += total.time;

  std::string table = fmt::format("{:>10} {:>6} {:>8}  {}\n", "seconds", "share", "runs", category);
  for (const auto &[name, total] : rows)
    table += fmt::format("{:10.4f} {:5.1f}% {:8}  {}\n", total.time.count(),
                         100 * (total.time / sum), total.count, name);
  return rows.empty() ? "" : table;
}

void Trace::flush() {
  if (status && stream)
    status = stream->append(asBytes(pending));
  pending.clear();
}

void Trace::complete() {
  if (std::exchange(isComplete, true))
    return;
  pending += "\n]}\n";
  if (!stream) {
    // A run that had nothing left to do keeps its earlier timeline.
    if (totalsByCategory.contains("stage"))
      status = writeFile(path, std::exchange(pending, {}));
    return;
  }
  flush();
  if (status)
    status = stream->commit();
}

Status Trace::finish() {
  std::scoped_lock lock(mutex);
  complete();
  return status;
}

} // namespace neb
