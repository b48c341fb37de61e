#include "runtime/data/RowOrder.h"

#include "support/Random.h"

#include <algorithm>
#include <bit>

namespace neb {

uint64_t shuffled(uint64_t position, uint64_t size, uint64_t seed, uint32_t epoch) {
  // A Feistel network permutes the next even power of two. Applying it until the value is below
  // `size` leaves a permutation of [0, size). Narrow networks need many rounds to mix.
  constexpr uint32_t kRounds = 12;
  int halfBits = std::max<int>(2, (std::bit_width(size - 1) + 1) / 2);
  uint64_t mask = (uint64_t{1} << halfBits) - 1;
  uint32_t key = rowKey(seed, /*step=*/0, epoch); // No real row has step 0.
  do {
    uint64_t high = position >> halfBits, low = position & mask;
    for (uint32_t round = 0; round < kRounds; ++round) {
      high ^= deriveKey(deriveKey(key, round), uint32_t(low)) & mask;
      std::swap(high, low);
    }
    position = high << halfBits | low;
  } while (position >= size);
  return position;
}

std::vector<uint64_t> rowsOfStep(const proto::Data &data, int64_t step) {
  uint64_t size = data.train().rows();
  uint64_t stepsPerEpoch = (size - 1) / data.batch_size() + 1;
  auto epoch = uint32_t((step - 1) / stepsPerEpoch);
  uint64_t first = (step - 1) % stepsPerEpoch * data.batch_size();

  std::vector<uint64_t> rows(std::min<uint64_t>(data.batch_size(), size - first));
  for (uint64_t position = first; uint64_t &row : rows) {
    row = data.shuffle() ? shuffled(position, size, data.seed(), epoch) : position;
    ++position;
  }
  return rows;
}

} // namespace neb
