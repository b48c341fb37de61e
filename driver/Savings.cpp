#include "driver/Savings.h"

#include <fmt/format.h>

#include <algorithm>

namespace neb {
namespace {

using job::Model;

const job::Lora kUsualLora{.rank = 16, .alpha = 32};

/// Appends the saving that `change` makes of `base`, unless it returns false for every model.
template <typename Change>
void tryOn(std::vector<Saving> &savings, Saving base, const std::string &setting, Change change) {
  if (std::ranges::count_if(base.job.models, change) == 0)
    return;
  base.settings += (base.settings.empty() ? "" : " and ") + setting;
  savings.push_back(std::move(base));
}

void tryQuantizing(std::vector<Saving> &savings, const Saving &base) {
  for (int bits : {8, 4})
    tryOn(savings, base, fmt::format("model.quantize = \"int{}\"", bits), [=](Model &model) {
      bool saves = (model.lora || !model.freeze.empty()) &&
                   (model.quantizedBits == 0 || model.quantizedBits > bits);
      model.quantizedBits = saves ? bits : model.quantizedBits;
      return saves;
    });
}

} // namespace

std::vector<Saving> listSavings(const job::Job &job) {
  using Kind = job::Optimizer::Kind;
  std::vector<Saving> savings;
  tryOn(savings, {"", job}, "train.optimizer = \"adamw8bit\"", [](Model &model) {
    bool saves = model.optimizer.kind == Kind::AdamW && !model.lora;
    model.optimizer.kind = saves ? Kind::AdamW8Bit : model.optimizer.kind;
    return saves;
  });
  tryQuantizing(savings, savings.empty() ? Saving{"", job} : Saving(savings.back()));

  size_t before = savings.size();
  std::string lora =
      fmt::format("model.lora = {{ rank = {}, alpha = {} }}", kUsualLora.rank, kUsualLora.alpha);
  tryOn(savings, {"", job}, lora, [](Model &model) {
    // Adapters on random weights would learn little.
    bool saves = !model.lora && !model.startsAtRandom;
    model.lora = saves ? kUsualLora : model.lora;
    return saves;
  });
  if (savings.size() > before)
    tryQuantizing(savings, Saving(savings.back()));
  return savings;
}

} // namespace neb
