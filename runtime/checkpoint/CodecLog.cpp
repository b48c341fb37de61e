#include "runtime/checkpoint/CodecLog.h"

#include "runtime/checkpoint/JsonFile.h"
#include "support/Codec.h"

#include <algorithm>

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
    Json line = Json::parse(text, nullptr, false);
    std::optional step = member<int64_t>(line, "step");
    if (!step)
      return false;
    CodecBits bits = first;
    for (size_t link = 0; link < bits.size(); ++link)
      if (bits[link] != 0)
        bits[link] = member<int64_t>(line["bits"], nameOf(bundle, bundle.links(int(link))).c_str())
                         .value_or(bits[link]);
    if (!bits.empty() && suits(bundle, bits))
      entries[*step] = bits;
    return true;
  });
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
  Json line = {{"step", step}};
  for (size_t link = 0; link < bits.size(); ++link)
    if (bits[link] != 0)
      line["bits"][nameOf(bundle, bundle.links(int(link)))] = bits[link];
  lines.append(line.dump());
}

Status CodecLog::clear() {
  entries.clear();
  return lines.cutAfter(-1);
}

} // namespace neb
