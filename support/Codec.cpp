#include "support/Codec.h"

#include "support/Names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

namespace neb {
namespace {

struct Format {
  std::string_view name;
  int bits;
  bool isQuantized = true;
};

/// Indexed by `NumberFormat`.
constexpr std::array<Format, 9> kFormats{{{"none", 32, false},
                                          {"fp16", 16, false},
                                          {"bf16", 16, false},
                                          {"int8", 8},
                                          {"int6", 6},
                                          {"int5", 5},
                                          {"int4", 4},
                                          {"int3", 3},
                                          {"int2", 2}}};

/// `name(argument)`, or a bare `name`.
struct Call {
  std::string_view name;
  std::optional<std::string_view> argument;
};

Result<Call> splitCall(std::string_view text) {
  size_t open = text.find('(');
  if (open == std::string_view::npos)
    return Call{text, std::nullopt};
  if (!text.ends_with(')'))
    return badInput("codec \"{}\" lacks its closing parenthesis", text);
  return Call{text.substr(0, open), text.substr(open + 1, text.size() - open - 2)};
}

Result<double> parseRatio(const Call &call) {
  std::string_view text = call.argument.value_or("");
  double ratio = 0;
  auto [end, error] = std::from_chars(text.begin(), text.end(), ratio);
  if (error != std::errc() || end != text.end() || !(ratio > 0 && ratio <= 1))
    return badInput("{0} takes the share to keep, above 0 and at most 1, as in {0}(0.6)",
                    call.name);
  return ratio;
}

tl::unexpected<Error> unknownCodec(std::string_view name) {
  std::vector<std::string> known(kFormats.size());
  std::ranges::transform(kFormats, known.begin(), &Format::name);
  known.insert(known.end(), {"svd", "topk", "auto"});
  std::string list;
  for (const std::string &each : known)
    list += (list.empty() ? "" : ", ") + each;
  return badInput("unknown codec \"{}\" (there are {}){}", name, list, suggestNearest(name, known));
}

} // namespace

int bitsOf(NumberFormat format) { return kFormats[static_cast<size_t>(format)].bits; }

bool isQuantized(NumberFormat format) { return kFormats[static_cast<size_t>(format)].isQuantized; }

NumberFormat formatWithBits(int bits) {
  return static_cast<NumberFormat>(std::ranges::find(kFormats, bits, &Format::bits) -
                                   kFormats.begin());
}

Result<Codec> Codec::parse(std::string_view text) {
  std::string compact(text);
  std::erase(compact, ' ');
  if (compact == "auto")
    return Codec{.automatic = true};

  Codec codec;
  NEB_ASSIGN(Call call, splitCall(compact));
  if (const auto *found = std::ranges::find(kFormats, call.name, &Format::name);
      found != kFormats.end()) {
    codec.format = static_cast<NumberFormat>(found - kFormats.begin());
    if (!call.argument)
      return codec;
    NEB_ASSIGN(call, splitCall(*call.argument));
    if (call.name != "svd" && call.name != "topk")
      return badInput("in codec \"{}\", only svd or topk can stand inside {}, as in {}(svd(0.6))",
                      text, found->name, found->name);
  }
  if (call.name != "svd" && call.name != "topk")
    return unknownCodec(call.name);
  codec.reduction = call.name == "svd" ? Reduction::Svd : Reduction::TopK;
  NEB_ASSIGN(codec.share, parseRatio(call));
  return codec;
}

std::string Codec::str() const {
  if (automatic)
    return "auto";
  std::string_view name = kFormats[static_cast<size_t>(format)].name;
  if (reduction == Reduction::None)
    return std::string(name);
  std::string inner = fmt::format("{}({})", reduction == Reduction::Svd ? "svd" : "topk", share);
  return format == NumberFormat::Fp32 ? inner : fmt::format("{}({})", name, inner);
}

} // namespace neb
