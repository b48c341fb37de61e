// The [plan] table, and the file of measurements that it names.
#include "frontends/job/Sections.h"
#include "support/Files.h"

namespace neb::job {
namespace {

constexpr int kMeasurementsVersion = 1;

/// Takes a measured figure where the job states none, and shows it in `--print-job`.
template <typename T, typename Make>
Status adopt(Table &root, const std::string &key, const Json &entry, const char *name,
             std::optional<T> &figure, Make make) {
  if (!entry.contains(name) || entry[name].is_null())
    return {};
  if (!entry[name].is_number() ||
      !Interval{.most = 1e18, .excludesLeast = true}.contains(entry[name]))
    return badInput("the {} of {} must be a number above 0", name, key.substr(0, key.rfind('.')));
  if (!figure) {
    figure = make(entry[name].get<double>());
    root.record(key, entry[name]);
  }
  return {};
}

/// Clouds and links that the job no longer lists are passed over.
Status adoptMeasurements(Table &root, const Json &file, Job &job) {
  if (!file.is_object() || !file.contains("version") || file["version"] != kMeasurementsVersion)
    return badInput("is not a file that this release's `nebula probe` writes");
  const Json clouds = file.value("clouds", Json()), links = file.value("links", Json());
  for (CloudId id = 0; id < job.clouds.size(); ++id) {
    Cloud &cloud = job.clouds[id];
    const Json entry = clouds.contains(cloud.name) ? clouds[cloud.name] : Json();
    NEB_TRY(adopt(root, fmt::format("cloud.{}.speed", id), entry, "speed", cloud.speed,
                  std::identity()));
    NEB_TRY(adopt(root, fmt::format("cloud.{}.memory", id), entry, "memory_bytes",
                  cloud.memoryBytes, [](double bytes) { return static_cast<int64_t>(bytes); }));
  }
  for (size_t index = 0; index < job.links.size(); ++index) {
    Link &link = job.links[index];
    const std::string &first = job.clouds[link.first].name, &second = job.clouds[link.second].name;
    for (const Json &entry : links) {
      if (!entry.contains("between") || (entry["between"] != Json::array({first, second}) &&
                                         entry["between"] != Json::array({second, first})))
        continue;
      NEB_TRY(adopt(root, fmt::format("link.{}.bandwidth", index), entry, "bandwidth",
                    link.bandwidth, [](double bits) { return Bandwidth{bits}; }));
      NEB_TRY(adopt(root, fmt::format("link.{}.rtt", index), entry, "rtt", link.roundTrip,
                    [](double seconds) { return Seconds(seconds); }));
    }
  }
  return {};
}

} // namespace

void readPlanning(Table &root, const std::filesystem::path &folder, Job &job) {
  Table table = root.table("plan");
  Planning &plan = job.plan;
  plan.schedule = table.choiceOrFirst<Schedule>("schedule", {"auto", "blocking", "gpipe", "1f1b"});
  plan.inFlight = table.integer("in_flight", 1, 1 << 16);
  if (plan.inFlight && (plan.schedule == Schedule::Blocking || plan.schedule == Schedule::GPipe))
    table.fail("in_flight", "this plan.schedule sets the micro-batches in flight; remove one key");
  if (table.raw("recompute"))
    plan.recompute = table.flag("recompute", false);

  std::optional<std::string> name = table.text("measured");
  if (!name)
    return;
  std::filesystem::path path = resolvePath(folder, *name);
  Result<std::string> text = readFile(path, 1 << 24);
  if (!text)
    return table.fail("measured", text.error().message + "; `nebula probe` writes it");
  if (Status adopted = adoptMeasurements(root, Json::parse(*text, nullptr, false), job); !adopted)
    table.fail("measured", fmt::format("{}: {}", path.string(), adopted.error().message));
}

} // namespace neb::job
