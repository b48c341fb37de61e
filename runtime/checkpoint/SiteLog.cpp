#include "runtime/checkpoint/SiteLog.h"

#include "runtime/checkpoint/JsonFile.h"

#include <algorithm>
#include <sstream>

namespace neb {

SiteLog::SiteLog(const proto::Bundle &bundle, std::string text)
    : bundle(bundle), lines(std::move(text)) {
  auto find = [&](const Json &name) {
    return name.is_string() ? findCloud(bundle, name.get<std::string>()) : std::nullopt;
  };
  std::istringstream stream(lines);
  for (std::string printed; std::getline(stream, printed);) {
    Json line = Json::parse(printed, nullptr, false);
    std::optional step = member<int64_t>(line, "after_step");
    if (!step)
      continue;
    SiteChange change{.step = *step, .term = member<int64_t>(line, "term").value_or(0)};
    for (const Json &name : line["away"])
      if (std::optional site = find(name))
        change.away.insert(*site);
    for (const auto &[name, source] : line["copied"].items())
      if (std::optional site = find(name), donor = find(source); site && donor)
        change.donors[*site] = *donor;
    add(std::move(change));
  }
}

void SiteLog::add(SiteChange change) {
  std::erase_if(standing, [&](const SiteChange &earlier) { return earlier.step > change.step; });
  standing.push_back(std::move(change));
}

bool SiteLog::isNews(const SiteChange &change) const {
  SiteChange last = standing.empty() ? SiteChange() : standing.back();
  return change.step < last.step || change.away != last.away || !change.donors.empty();
}

void SiteLog::note(const SiteChange &change) {
  auto nameOf = [&](CloudId site) { return bundle.clouds(int(site)).name(); };
  Json line = {{"after_step", change.step},
               {"away", Json::array()},
               {"copied", Json::object()},
               {"term", change.term}};
  for (CloudId site : change.away)
    line["away"].push_back(nameOf(site));
  for (auto [site, donor] : change.donors)
    line["copied"][nameOf(site)] = nameOf(donor);
  lines += line.dump() + "\n";
  add(change);
}

bool SiteLog::isBorrowed(CloudId site, int64_t step) const {
  return std::ranges::any_of(standing, [&](const SiteChange &change) {
    return change.step == step && change.donors.contains(site);
  });
}

int64_t SiteLog::lastStepOf(CloudId site) const {
  size_t index = standing.size() - 1;
  while (index > 0 && (standing[index - 1].away.contains(site) ||
                       standing[index - 1].step == standing[index].step))
    --index;
  return standing[index].step;
}

} // namespace neb
