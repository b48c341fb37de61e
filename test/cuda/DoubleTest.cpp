// The double finds what would go wrong on a GPU only now and then. Each kernel here is a sound one
// with one thing changed.
#include "test/cuda/double/Grid.h"

#include <gmock/gmock.h>

namespace neb::fake {
namespace {

using testing::HasSubstr;

/// Each thread hands its number to its opposite in the block, which swaps it with a neighbour.
constexpr std::string_view kReverse = R"(
.version 7.8
.target sm_90
.visible .entry reverse(
  .param .u64 .ptr .global .align 1 out
)
{
  ld.param.b64 %rd1, [out];
  mov.u32 %r1, %tid.x;
  mov.u32 %r2, %ctaid.x;
  setp.gt.u32 %p1, %r1, 40;
  mul.wide.u32 %rd2, %r1, 4;
  st.shared.b32 [%rd2], %r1;
  bar.sync 0;
$Read:
  sub.s64 %rd3, 252, %rd2;
  ld.shared.b32 %r3, [%rd3];
  shfl.sync.bfly.b32 %r4, %r3, 1, 31, -1;
$Write:
  mad.wide.u32 %rd4, %r2, 256, %rd2;
  add.s64 %rd5, %rd1, %rd4;
  st.global.b32 [%rd5], %r4;
  ret;
})";

class Double : public testing::Test {
protected:
  /// Returns the fault, if there is one.
  std::string run(std::string_view from, std::string_view to) {
    std::string text(kReverse);
    text.replace(text.find(from), from.size(), to);
    try {
      Assembly module = parsePtx(text);
      runGrid({&module.kernels.at("reverse"), 2, 64, 512, {out}}, memory);
      return "";
    } catch (const Fault &fault) {
      return fault.what();
    }
  }

  GlobalMemory memory;
  uint64_t out = memory.allocate(512);
};

TEST_F(Double, RunsBarriersAndShuffles) {
  ASSERT_EQ(run("", ""), "");
  const auto *numbers = reinterpret_cast<int32_t *>(memory.at(out, 512));
  for (int thread = 0; thread < 128; ++thread)
    EXPECT_EQ(numbers[thread], 63 - (thread % 64 ^ 1));
}

TEST_F(Double, FindsRaces) {
  EXPECT_THAT(run("bar.sync 0;", ""), HasSubstr("that nothing wrote"));
  EXPECT_THAT(run("ret;", "st.shared.b32 [%rd2], %r1; ret;"), HasSubstr("a race"));
  EXPECT_THAT(run("%r2, 256", "%r2, 128"), HasSubstr("a race"));
  // Lanes of one warp are no exception, and a shuffle does not order their accesses.
  EXPECT_THAT(run("ret;", "xor.b64 %rd5, %rd5, 4; ld.global.b32 %r4, [%rd5]; ret;"),
              HasSubstr("a race"));
}

TEST_F(Double, FindsThreadsThatStayAway) {
  EXPECT_THAT(run("bar.sync", "@%p1 bra $End; bar.sync 0;\n$End:\n ret; bar.sync"),
              HasSubstr("do not all reach"));
  EXPECT_THAT(run("shfl", "@%p1 bra $Write; shfl"), HasSubstr("do not all reach"));
}

TEST_F(Double, FindsBadAddresses) {
  EXPECT_THAT(run("[%rd5]", "[%rd5+4]"), HasSubstr("outside every allocation"));
  EXPECT_THAT(run("[%rd5]", "[%rd5+2]"), HasSubstr("misaligned"));
  EXPECT_THAT(run("252", "512"), HasSubstr("outside shared memory"));
}

TEST_F(Double, RefusesWhatItDoesNotKnow) {
  EXPECT_THAT(run("ret;", "atom.global.add.f32 %r1, [%rd5], %r1; ret;"), HasSubstr("lacks"));
  EXPECT_THAT(run("ret;", "add.f32 %r1, %r1, %r1; ret;"), HasSubstr("lacks"));
}

} // namespace
} // namespace neb::fake
