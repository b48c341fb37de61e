#include "runtime/checkpoint/CodecLog.h"

#include "runtime/checkpoint/JsonFile.h"
#include "support/Codec.h"
#include "support/Files.h"

#include <algorithm>
#include <sstream>

namespace neb {
namespace {

CodecBits startingBitsOf(const proto::Bundle &bundle) {
  CodecBits bits;
  std::ranges::transform(bundle.links(), std::back_inserter(bits), &proto::Link::adaptive_bits);
  return std::ranges::all_of(bits, std::logical_not()) ? CodecBits() : bits;
}

} // namespace

bool suits(const proto::Bundle &bundle, const CodecBits &bits) {
  return std::ranges::equal(startingBitsOf(bundle), bits, [](uint32_t first, uint32_t given) {
    return first == 0 ? given == 0 : std::ranges::count(kAdaptiveBits, given) > 0;
  });
}

CodecLog::CodecLog(const std::filesystem::path &path, const proto::Bundle &bundle)
    : bundle(bundle), lines(path), first(startingBitsOf(bundle)) {
  lines.forEach([&](const std::string &text) {
    bool isWhole = true; // An earlier plan may have had other links.
    if (std::optional<Entry> entry = parse(text, isWhole))
      entries.insert(*entry);
    return true;
  });
}

std::optional<CodecLog::Entry> CodecLog::parse(const std::string &text, bool &isWhole) const {
  Json line = Json::parse(text, nullptr, false);
  std::optional step = member<int64_t>(line, "step");
  if (!step || first.empty())
    return std::nullopt;
  CodecBits bits = first;
  for (size_t link = 0; link < bits.size(); ++link) {
    if (bits[link] == 0)
      continue;
    std::optional given =
        member<int64_t>(line["bits"], nameOf(bundle, bundle.links(int(link))).c_str());
    isWhole &= given.has_value();
    bits[link] = given.value_or(bits[link]);
  }
  return suits(bundle, bits) ? std::optional(Entry(*step, bits)) : std::nullopt;
}

std::string CodecLog::print(int64_t step, const CodecBits &bits) const {
  Json line = {{"step", step}};
  for (size_t link = 0; link < bits.size(); ++link)
    if (bits[link] != 0)
      line["bits"][nameOf(bundle, bundle.links(int(link)))] = bits[link];
  return line.dump();
}

Status CodecLog::read(const std::filesystem::path &path) {
  if (first.empty())
    return badInput("{}: no link of this job adapts, so there is nothing to replay", path.string());
  NEB_ASSIGN(std::string whole, readFile(path));
  entries.clear();
  std::istringstream stream(whole);
  int number = 1;
  for (std::string text; std::getline(stream, text); ++number) {
    bool isWhole = true;
    std::optional<Entry> entry = parse(text, isWhole);
    if (entry && isWhole && entry->first > lastStep())
      entries.insert(*entry);
    else if (text.find_first_not_of(" \r") != text.npos)
      return badInput("{}:{}: should be a line such as {}, with a later step than the line before "
                      "and with 32, 8, 6, 5 or 4 bits",
                      path.string(), number, print(1, first));
  }
  if (entries.empty())
    return badInput("{}: lists no codecs", path.string());
  return {};
}

std::string CodecLog::text() const {
  std::string all;
  for (const auto &[step, bits] : entries)
    all += print(step, bits) + "\n";
  return all;
}

void CodecLog::restore(const std::string &text) {
  std::istringstream stream(entries.empty() ? text : "");
  bool isWhole = true;
  for (std::string line; std::getline(stream, line);)
    if (std::optional<Entry> entry = parse(line, isWhole))
      note(entry->first, entry->second);
}

const CodecBits &CodecLog::at(int64_t step) const {
  auto later = entries.upper_bound(step);
  return later == entries.begin() ? first : std::prev(later)->second;
}

void CodecLog::note(int64_t step, const CodecBits &bits) {
  if (bits.empty() || (!entries.empty() && at(step) == bits))
    return;
  entries.erase(entries.lower_bound(step), entries.end());
  // A disk that refuses this will refuse the next checkpoint too, which reports it.
  std::ignore = lines.cutAfter(step - 1);
  if (!entries.empty() && at(step) == bits)
    return;
  entries[step] = bits;
  lines.append(print(step, bits));
}

Status CodecLog::clear() {
  entries.clear();
  return lines.cutAfter(-1);
}

} // namespace neb
