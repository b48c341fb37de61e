#include "runtime/checkpoint/EventFile.h"

#include "runtime/format/Event.pb.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>

namespace neb {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "events.out.tfevents.";

Seconds sinceEpoch() { return std::chrono::system_clock::now().time_since_epoch(); }

/// Ours end in the time, to six decimals. Other writers put a host's name after the seconds.
bool isOurs(std::string_view name) {
  if (!name.starts_with(kPrefix))
    return false;
  std::string_view time = name.substr(kPrefix.size());
  return time.find_first_not_of("0123456789.") == time.npos && std::ranges::count(time, '.') == 1 &&
         time.size() - time.find('.') == 7;
}

/// CRC-32C, masked as TFRecord files have it.
uint32_t checksumOf(std::string_view bytes) {
  constexpr uint32_t kPolynomial = 0x82f63b78, kMask = 0xa282ead8;
  uint32_t crc = ~0U;
  for (char byte : bytes) {
    crc ^= uint8_t(byte);
    for (int bit = 0; bit < 8; ++bit)
      crc = crc >> 1 ^ (crc & 1) * kPolynomial;
  }
  return std::rotr(~crc, 15) + kMask;
}

template <typename Integer>
std::string littleEndian(Integer value) {
  return std::string(asText(std::as_bytes(std::span(&value, 1))));
}

std::string recordOf(const proto::Event &event) {
  std::string data = event.SerializeAsString(), size = littleEndian(uint64_t{data.size()});
  return size + littleEndian(checksumOf(size)) + data + littleEndian(checksumOf(data));
}

} // namespace

void EventFile::restart() {
  file = Descriptor();
  writtenBytes = 0;
  pending.clear();
  std::error_code ignored;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder, ignored))
    if (isOurs(entry.path().filename().native()))
      fs::remove(entry.path(), ignored);
}

void EventFile::append(int64_t step, const std::map<std::string, double> &scalars, Seconds age) {
  proto::Event event;
  event.set_wall_time((sinceEpoch() - age).count());
  if (writtenBytes == 0 && pending.empty()) {
    event.set_file_version("brain.Event:2");
    pending = recordOf(event);
  }
  event.set_step(step);
  proto::Event::Summary &summary = *event.mutable_summary();
  for (const auto &[tag, scalar] : scalars) {
    proto::Event::Summary::Value &value = *summary.add_value();
    value.set_tag(tag);
    value.set_simple_value(float(scalar));
  }
  pending += recordOf(event);

  if (!file) {
    fs::path path = folder / fmt::format("{}{:.6f}", kPrefix, sinceEpoch().count());
    file = Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  }
  if (file && file.writeAt(writtenBytes, asBytes(pending)))
    writtenBytes += std::exchange(pending, {}).size();
}

} // namespace neb
