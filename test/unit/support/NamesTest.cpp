#include "support/Names.h"

#include <gtest/gtest.h>

namespace neb {

TEST(Names, PatternsMatchWholeParts) {
  EXPECT_TRUE(matchesPattern("layer.1", "bert.layer.1.bias"));
  EXPECT_FALSE(matchesPattern("layer.1", "bert.layer.10.bias"));
  EXPECT_TRUE(matchesPattern("bert.*", "bert.layer.1.bias"));
  EXPECT_TRUE(matchesPattern("layer.[0-2]", "bert.layer.1.bias"));
  EXPECT_TRUE(matchesPattern("*_proj", "h.0.q_proj.weight"));
  EXPECT_FALSE(matchesPattern("proj", "h.0.q_proj.weight"));
}

TEST(Names, SuggestsOnlyWhatIsNear) {
  std::vector<std::string> clouds = {"home", "rented"};
  EXPECT_EQ(suggestNearest("rentd", clouds), "; did you mean \"rented\"?");
  EXPECT_EQ(suggestNearest("azure", clouds), "");
}

} // namespace neb
