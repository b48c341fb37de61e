#include "support/Units.h"

#include <gtest/gtest.h>

namespace neb {
namespace {

TEST(Units, TellsBitsFromBytesAndDecimalFromBinary) {
  EXPECT_EQ(parseBandwidth("10Mbit/s")->bitsPerSecond, 1e7);
  EXPECT_EQ(parseBandwidth("1.25 MB/s")->bitsPerSecond, 1e7);
  EXPECT_EQ(parseBytes("1GB"), 1'000'000'000);
  EXPECT_EQ(parseBytes("1GiB"), 1 << 30);
  EXPECT_EQ(parseSeconds("0ms"), Seconds(0));
}

TEST(Units, RefusesWhatIsNoQuantity) {
  for (const char *text : {"", "50", "ms", "-1ms", "nanms", "infs", "1e999s", "5 0ms", "50MS"})
    EXPECT_FALSE(parseSeconds(text)) << text;
  EXPECT_FALSE(parseBandwidth("0bit/s"));
  EXPECT_FALSE(parseBytes("1e30GB"));
}

TEST(Units, PrintsThreeDigits) {
  EXPECT_EQ(formatBytes(3'145'728), "3.15 MB");
  EXPECT_EQ(formatBytes(999'999), "1 MB");
  EXPECT_EQ(formatSeconds(Seconds(0.05)), "50 ms");
  EXPECT_EQ(formatBandwidth({1e7}), "10 Mbit/s");
}

} // namespace
} // namespace neb
