#include "support/Patterns.h"

#include <gtest/gtest.h>

namespace neb {
namespace {

TEST(Patterns, SuggestsPartsOfNamesOrElseShowsNames) {
  std::vector<std::string> names{"bert.embeddings.weight", "bert.layer.0.query.weight"};
  EXPECT_EQ(suggestPattern("embedding", names), R"(; did you mean "embeddings"?)");
  EXPECT_EQ(suggestPattern("layers.0", names), R"(; did you mean "layer.0"?)");
  EXPECT_EQ(suggestPattern("xxxxxxxx", names),
            R"(; the names run from "bert.embeddings.weight" to "bert.layer.0.query.weight")");
}

} // namespace
} // namespace neb
