#include "frontends/job/Parts.h"

#include "frontends/job/Document.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace neb::job {
namespace {

/// The places of the keys under `from`, as those of the keys under `to`.
Locations placesUnder(const Job &job, const std::string &from, const std::string &to) {
  Locations moved;
  for (const auto &[key, place] : job.locations)
    if (key == from || key.starts_with(from + "."))
      moved[to + key.substr(from.size())] = place;
  return moved;
}

/// Drops all other clouds with their links, and renumbers what is left.
void keepClouds(Job &job, const std::vector<CloudId> &kept) {
  Job whole = job;
  auto isDropped = [&](CloudId cloud) { return std::ranges::count(kept, cloud) == 0; };
  auto renumber = [&](CloudId &cloud) { cloud = std::ranges::find(kept, cloud) - kept.begin(); };
  auto copyPlace = [&](std::string_view list, size_t from, size_t to) {
    job.locations.merge(
        placesUnder(whole, fmt::format("{}.{}", list, from), fmt::format("{}.{}", list, to)));
  };
  std::erase_if(job.locations, [](const auto &entry) {
    return entry.first.starts_with("cloud.") || entry.first.starts_with("link.");
  });

  job.clouds.clear();
  for (CloudId cloud : kept) {
    copyPlace("cloud", cloud, job.clouds.size());
    job.clouds.emplace_back(whole.clouds[cloud]).mirror.reset();
    job.clouds.back().site.reset();
  }
  job.links.clear();
  for (size_t index = 0; index < whole.links.size(); ++index) {
    Link link = whole.links[index];
    if (isDropped(link.first) || isDropped(link.second))
      continue;
    renumber(link.first);
    renumber(link.second);
    copyPlace("link", index, job.links.size());
    job.links.push_back(link);
  }
  for (Data &data : job.dataSets) {
    renumber(data.owner);
    std::erase_if(data.sharedWith, isDropped);
    std::ranges::for_each(data.sharedWith, renumber);
  }
  for (Model &model : job.models)
    if (model.member)
      renumber(model.member->cloud);
}

/// `last` and, before it, each model that feeds the next and has no loss of its own.
std::vector<Model> chainTo(const Job &job, const Model &last) {
  std::vector<Model> chain{last};
  while (!chain.front().member->sources.empty()) {
    const Model &source = *job.findModel(chain.front().member->sources.front());
    if (source.loss != Loss::None)
      break;
    chain.insert(chain.begin(), source);
  }
  return chain;
}

Job jobOfChain(const Job &job, const std::vector<Model> &chain) {
  Job part = job;
  if (const Data *first = job.findData(chain.front().member->data))
    part = withDataSet(job, first - job.dataSets.data());
  part.models = chain;
  part.dataSets.clear();
  std::vector<CloudId> clouds;
  for (const Model &model : chain) {
    if (!model.member->data.empty())
      part.dataSets.push_back(*job.findData(model.member->data));
    if (std::ranges::count(clouds, model.member->cloud) == 0)
      clouds.push_back(model.member->cloud);
  }
  keepClouds(part, clouds);

  auto &[route, cuts] = part.partition;
  for (const Model &model : part.models) {
    if (!route.empty() && route.back() == model.member->cloud)
      continue;
    if (!route.empty())
      cuts.push_back(model.prefix() + "*");
    route.push_back(model.member->cloud);
  }
  part.locations["partition"] = job.where(chain.back().keyOf("from"));
  return part;
}

} // namespace

void relocate(Job &job, const std::string &from, const std::string &to) {
  Locations moved = placesUnder(job, from, to);
  moved.merge(job.locations);
  job.locations = std::move(moved);
}

Job withDataSet(const Job &job, size_t index) {
  Job single = job;
  single.dataSets = {job.dataSets[index]};
  relocate(single, fmt::format("data.{}", index), "data");
  return single;
}

Job asPipeline(const Job &job) {
  Job pipeline = withDataSet(job, 0);
  pipeline.train.dataParallel.reset();
  for (Cloud &cloud : pipeline.clouds)
    cloud.site.reset();
  return pipeline;
}

Job jobOfSite(const Job &job, size_t index) {
  Job alone = withDataSet(job, index);
  alone.train.dataParallel.reset();
  std::vector<CloudId> site{alone.data().owner};
  for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
    if (job.clouds[cloud].site == site[0])
      site.push_back(cloud);
  keepClouds(alone, site);
  return alone;
}

std::vector<Job> splitByLoss(const Job &job) {
  std::vector<Job> parts;
  for (const Model &model : job.models)
    if (model.loss != Loss::None)
      parts.push_back(jobOfChain(job, chainTo(job, model)));
  return parts;
}

std::vector<Job> splitIntoParts(const Job &job) {
  if (job.isEnsemble())
    return splitByLoss(job);
  if (!job.train.dataParallel)
    return {job};
  std::vector<Job> parts;
  parts.reserve(job.dataSets.size());
  for (size_t index = 0; index < job.dataSets.size(); ++index)
    parts.push_back(jobOfSite(job, index));
  return parts;
}

std::vector<int64_t> shareBatch(int64_t batchSize, std::span<const int64_t> rows,
                                std::span<const double> weights) {
  std::vector<int64_t> shares(rows.size(), 1);
  int64_t total = std::min(batchSize, std::reduce(rows.begin(), rows.end()));
  // Sainte-Lague's method: each further row goes to the set whose share lags most.
  for (int64_t dealt = std::ssize(rows); dealt < total; ++dealt) {
    size_t next = 0;
    double greatest = -1;
    for (size_t index = 0; index < rows.size(); ++index)
      if (double claim = weights[index] / (double(shares[index]) + 0.5);
          shares[index] < rows[index] && claim > greatest)
        std::tie(next, greatest) = std::pair(index, claim);
    ++shares[next];
  }
  return shares;
}

} // namespace neb::job
