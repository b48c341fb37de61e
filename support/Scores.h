// The scores that the clouds work out themselves, and so can keep the best step by.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace neb {

constexpr std::string_view kLossScore = "loss", kAccuracyScore = "accuracy";
/// These two follow from a cross-entropy and from a squared error.
constexpr std::string_view kPerplexityScore = "perplexity", kRmseScore = "rmse";
/// And these from the output `class_counts`. The first is for two classes.
constexpr std::array<std::string_view, 3> kClassScores = {"f1", "macro_f1", "matthews"};

constexpr bool isClassScore(std::string_view score) {
  return std::ranges::count(kClassScores, score) > 0;
}

constexpr bool isBestWhenLowest(std::string_view score) {
  return score == kLossScore || score == kPerplexityScore || score == kRmseScore;
}

} // namespace neb
