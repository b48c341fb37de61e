#include "support/Draw.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace neb {
namespace {

using Wide = unsigned __int128;

constexpr size_t kChunk = size_t{1} << 14;

Wide join(uint64_t high, uint64_t low) { return Wide(high) << 64 | low; }

/// log(m 2^e) = 2 atanh((m - 1) / (m + 1)) + e log 2. The C library's differs between machines.
double portableLog(double value) {
  int exponent = 0;
  double mantissa = std::frexp(value, &exponent);
  if (mantissa < 0.7071067811865476) {
    mantissa += mantissa;
    --exponent;
  }
  double ratio = (mantissa - 1) / (mantissa + 1), series = 0;
  for (double power : {11, 9, 7, 5, 3, 1})
    series = series * (ratio * ratio) + 1 / power;
  return 2 * ratio * series + exponent * 0.6931471805599453;
}

class Stream {
public:
  explicit Stream(const Draw &draw)
      : draw(draw), state(join(draw.generator[0], draw.generator[1])),
        increment(join(draw.generator[2], draw.generator[3])) {}

  void appendChunk(std::vector<float> &values) {
    const std::vector<double> &p = draw.parameters;
    std::vector<double> x = fractions();
    if (!draw.isNormal) {
      for (double fraction : x)
        values.push_back(float(p[0] + (p[1] - p[0]) * fraction));
      return;
    }
    // Marsaglia's polar method.
    std::vector<double> y = fractions();
    size_t inside = 0;
    for (size_t i = 0; i < kChunk; ++i) {
      double u = 2 * x[i] - 1, v = 2 * y[i] - 1, square = u * u + v * v;
      if (square <= 0 || square >= 1)
        continue;
      double scale = std::sqrt(-2 * portableLog(square) / square);
      x[inside] = u * scale;
      y[inside++] = v * scale;
    }
    for (const std::vector<double> *half : {&x, &y})
      for (double normal : std::span(*half).first(inside))
        if (double value = p[0] + p[1] * normal; p.size() == 2 || (p[2] <= value && value <= p[3]))
          values.push_back(float(value));
  }

private:
  std::vector<double> fractions() {
    std::vector<double> result(kChunk);
    for (double &fraction : result) {
      state = state * join(0x2360ed051fc65da4, 0x4385df649fccf645) + increment;
      uint64_t bits = std::rotr(uint64_t(state >> 64) ^ uint64_t(state), int(state >> 122));
      fraction = double(bits >> 11) * 0x1p-53;
    }
    return result;
  }

  const Draw &draw;
  Wide state, increment;
};

} // namespace

bool Draw::isValid() const {
  const std::vector<double> &p = parameters;
  if (!std::ranges::all_of(p, [](double number) { return std::isfinite(number); }) ||
      generator[3] % 2 == 0)
    return false;
  return p.size() == 2 || (isNormal && p.size() == 4 && p[2] <= p[0] && p[0] <= p[3] &&
                           p[3] - p[2] >= std::abs(p[1]));
}

Status streamDraw(const Draw &draw, int64_t rows, int64_t columns, const ByteSink &sink) {
  Stream stream(draw);
  std::vector<float> values;
  for (int64_t done = 0, count = 0; done < rows * columns; done += count) {
    count = std::min(kPieceElements, rows * columns - done);
    while (std::ssize(values) < count)
      stream.appendChunk(values);
    if (draw.zeroRow && *draw.zeroRow >= 0 && *draw.zeroRow < rows) {
      auto at = [&](int64_t row) { return std::clamp<int64_t>(row * columns - done, 0, count); };
      std::fill(values.begin() + at(*draw.zeroRow), values.begin() + at(*draw.zeroRow + 1), 0.0F);
    }
    NEB_TRY(sink(std::as_bytes(std::span(values).first(count))));
    values.erase(values.begin(), values.begin() + count);
  }
  return {};
}

} // namespace neb
