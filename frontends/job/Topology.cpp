// The [[cloud]], [[link]] and [partition] tables.
#include "frontends/job/Sections.h"
#include "runtime/format/Keys.h"

#include <cctype>
#include <cstring>

namespace neb::job {
namespace {

/// Reads a quantity such as "50ms" with one of the parsers of support/Units.h.
template <typename T>
std::optional<T> readQuantity(Table &table, std::string_view name,
                              std::optional<T> (*parse)(std::string_view),
                              std::string_view expected) {
  const Json *value = table.raw(name);
  if (!value)
    return std::nullopt;
  std::optional<T> quantity = parse(value->is_string() ? value->get<std::string>() : "");
  if (!quantity)
    table.reject(name, expected);
  return quantity;
}

/// Reads the device, and the key that only its backend takes.
void readDevice(Table &table, Cloud &cloud) {
  std::vector<std::string_view> names;
  for (const Backend *backend : listBackends())
    names.push_back(backend->name);
  cloud.device = table.textOr("device", names.front());
  table.choice("device", names);
  for (const Backend *backend : listBackends()) {
    std::string_view key = backend->variantKey;
    if (!key.empty() && backend->name == cloud.device)
      cloud.variant = table.textOr(key, backend->usualVariant);
    else if (!key.empty() && table.raw(key))
      table.fail(key, fmt::format("{} is for device = \"{}\"; remove it", table.keyOf(key),
                                  backend->name));
  }
}

/// A configuration's `ProxyCommand` hands parts of a destination to a shell, so it may hold only
/// what the names of users and hosts need.
bool isDestination(std::string_view text) {
  return !text.starts_with('-') && std::ranges::all_of(text, [](unsigned char letter) {
    return std::isalnum(letter) || letter > 127 || (letter && std::strchr("_.-+@:/[]%", letter));
  });
}

/// Checks the keys that say how `nebula run` reaches the cloud. Nothing else reads them.
void checkAccess(Table &table) {
  if (!isDestination(table.text("ssh").value_or("")))
    table.reject("ssh",
                 R"(a destination such as "gpu", "me@gpu.example.org" or "ssh://me@host:22")",
                 "; options go in your SSH configuration");
  if (table.text("folder").value_or("").find('\0') != std::string::npos)
    table.reject("folder", "a path");

  const Json *slurm = table.raw("slurm");
  if (slurm && *slurm != false && !table.has("ssh"))
    table.fail("slurm", "a cloud under Slurm needs ssh, the destination of its login node");
  if (!slurm || slurm->is_boolean())
    return;
  for (const std::string &option : table.texts("slurm"))
    if (!option.starts_with("--") || option.find(' ') < option.find('=') ||
        option.find('\0') != std::string::npos)
      table.reject("slurm", R"(true, false or options of sbatch, as in ["--partition=gpu"])");
}

/// The names of other clouds, which may be listed later.
struct Mentions {
  std::string site, mirror;
};

Cloud readCloud(Table table, const Job &job, std::string_view usualTarget, Mentions &mentions) {
  Cloud cloud;
  cloud.name = table.text("name").value_or("");
  if (!table.has("name"))
    table.fail("name", fmt::format("cloud {} needs a name", job.clouds.size()));
  else if (!isPlainName(cloud.name))
    table.reject("name", "made of letters, digits, _ and -");
  else if (job.findCloud(cloud.name))
    table.fail("name", fmt::format("two clouds are named \"{}\"; rename one", cloud.name));

  readDevice(table, cloud);
  cloud.speed = table.number("speed", {.least = 1e-6, .most = 1e6});
  cloud.threads = table.integer("threads", 1, 4096);
  if (std::string target = table.textOr("target", usualTarget); target != "native")
    cloud.target = target;

  cloud.address = table.text("address").value_or("");
  if (Result<Address> address = parseAddress(cloud.address); !address && !cloud.address.empty())
    table.fail("address", address.error().message);
  checkAccess(table);
  cloud.publicKey = table.text("public_key").value_or("");
  if (!cloud.publicKey.empty() && !isPublicKeyText(cloud.publicKey))
    table.reject("public_key", "what `nebula keygen` printed: ed25519: and 64 hexadecimal digits");
  else if (!cloud.publicKey.empty() &&
           std::ranges::count(job.clouds, cloud.publicKey, &Cloud::publicKey) > 0)
    table.fail("public_key", "two clouds have this public_key; make a key for each");
  mentions.site = table.text("site").value_or("");
  mentions.mirror = table.text("mirror_to").value_or("");
  cloud.awayAfter = readQuantity(table, "away_after", parseSeconds, "a time such as \"30s\"");
  if (cloud.awayAfter && cloud.awayAfter->count() <= 0)
    table.reject("away_after", "longer than no time");
  else if (cloud.awayAfter)
    table.record("away_after", cloud.awayAfter->count());
  cloud.memoryBytes = readQuantity(table, "memory", parseBytes, "a size such as \"16GiB\"");
  if (cloud.memoryBytes)
    table.record("memory", *cloud.memoryBytes);

  cloud.devices = table.integerOr("devices", 1, 1, 256);
  cloud.replicas = table.integerOr("replicas", 1, 1, 4096);
  return cloud;
}

Codec readCodec(Table &table, std::string_view name, std::string_view fallback = "auto") {
  Result<Codec> codec = Codec::parse(table.textOr(name, fallback));
  if (!codec)
    table.fail(name, fmt::format("{}: {}", table.keyOf(name), codec.error().message));
  return codec.value_or(Codec());
}

/// A codec that a phase does not name stays as it was.
CodecPhase readPhase(Table table, const CodecPhase &before) {
  if (!table.has("from_step"))
    table.fail("from_step", "a phase needs from_step, the first step that takes its codecs");
  return {table.integer("from_step", before.fromStep + 1).value_or(before.fromStep),
          readCodec(table, "forward", before.forward.str()),
          readCodec(table, "backward", before.backward.str())};
}

void readEnds(Table &table, const Job &job, Link &link) {
  std::vector<std::string> ends = table.texts("between");
  auto fail = [&](const std::string &fault) {
    table.fail("between", fmt::format("link {} {}", job.links.size(), fault));
  };
  if (ends.size() != 2)
    return fail("needs its two clouds, as in between = [\"home\", \"rented\"]");
  Result<CloudId> first = job.findCloud(ends[0]);
  Result<CloudId> second = job.findCloud(ends[1]);
  if (!first || !second)
    return fail((first ? second : first).error().message);
  if (*first == *second)
    return fail(fmt::format("joins cloud \"{}\" to itself; name two clouds", ends[0]));
  if (job.findLink(*first, *second))
    return fail(fmt::format("joins \"{}\" and \"{}\" a second time; one link carries both "
                            "directions",
                            ends[0], ends[1]));
  link.first = *first;
  link.second = *second;
}

Link readLink(Table table, const Job &job) {
  Link link;
  readEnds(table, job, link);
  link.bandwidth = readQuantity(table, "bandwidth", parseBandwidth, "a rate such as \"10Mbit/s\"");
  if (link.bandwidth)
    table.record("bandwidth", link.bandwidth->bitsPerSecond);
  link.roundTrip = readQuantity(table, "rtt", parseSeconds, "a time such as \"50ms\"");
  if (link.roundTrip)
    table.record("rtt", link.roundTrip->count());
  link.forward = readCodec(table, "forward");
  link.backward = readCodec(table, "backward");
  CodecPhase phase{1, link.forward, link.backward};
  for (size_t index = 0, count = table.entries("phases"); index < count; ++index)
    link.phases.push_back(phase = readPhase(table.entry("phases", index), phase));

  bool joinsSites = !job.clouds.empty() && job.joinsSites(link);
  bool isOpen = link.forward.automatic && link.backward.automatic && link.phases.empty();
  link.adapts = isOpen && !joinsSites && !link.bandwidth;
  if (table.raw("adapt"))
    link.adapts = table.flag("adapt", false);
  if (link.adapts && joinsSites)
    table.fail("adapt", "between data-parallel sites the codec is chosen once, from the link's "
                        "bandwidth; state that, and remove adapt");
  else if (link.adapts && !isOpen)
    table.fail("adapt", "a link that adapts chooses its own codecs; remove adapt, or else forward, "
                        "backward and phases");
  return link;
}

void checkConnected(Table &root, const Job &job) {
  std::vector<CloudId> reached{0};
  for (size_t next = 0; next < reached.size(); ++next)
    for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
      if (std::ranges::count(reached, cloud) == 0 && job.findLink(reached[next], cloud))
        reached.push_back(cloud);
  for (CloudId cloud = 0; cloud < job.clouds.size(); ++cloud)
    if (std::ranges::count(reached, cloud) == 0)
      return root.fail(fmt::format("cloud.{}", cloud),
                       fmt::format("no path of links joins cloud \"{1}\" to \"{0}\"; add a "
                                   "[[link]] with between = [\"{0}\", \"{1}\"]",
                                   job.clouds[0].name, job.clouds[cloud].name));
}

CloudId resolveMirror(Table &root, const Job &job, CloudId cloud, const std::string &name) {
  std::string key = fmt::format("cloud.{}.mirror_to", cloud);
  CloudId mirror = resolveCloud(root, key, name, job);
  if (!job.findLink(cloud, mirror))
    root.fail(key, fmt::format("cloud \"{}\" can mirror only to another cloud that a link joins it "
                               "to, and \"{}\" is none",
                               job.clouds[cloud].name, name));
  return mirror;
}

} // namespace

CloudId resolveCloud(Table &table, std::string_view name, const std::string &cloudName,
                     const Job &job) {
  Result<CloudId> cloud = job.findCloud(cloudName);
  if (!cloud)
    table.fail(name, fmt::format("{} {}", table.keyOf(name), cloud.error().message));
  return cloud.value_or(0);
}

void readTopology(Table &root, Job &job) {
  std::vector<Mentions> mentions(root.entries("cloud"));
  // An address says that the bundles will travel, to processors that this one says nothing about.
  bool travels = !mentions.empty() &&
                 std::ranges::any_of(*root.raw("cloud"),
                                     [](const Json &cloud) { return cloud.contains("address"); });
  for (CloudId cloud = 0; cloud < mentions.size(); ++cloud)
    job.clouds.push_back(readCloud(root.entry("cloud", cloud), job, travels ? "portable" : "native",
                                   mentions[cloud]));
  for (CloudId cloud = 0; cloud < mentions.size(); ++cloud)
    if (const std::string &name = mentions[cloud].site;
        !name.empty() && name != job.clouds[cloud].name)
      job.clouds[cloud].site = resolveCloud(root, fmt::format("cloud.{}.site", cloud), name, job);
  if (job.clouds.empty())
    root.fail("cloud", "the list of clouds is empty; remove it to train in one local cloud");
  for (size_t index = 0, count = root.entries("link"); index < count; ++index)
    job.links.push_back(readLink(root.entry("link", index), job));
  checkConnected(root, job);
  for (CloudId cloud = 0; cloud < mentions.size(); ++cloud)
    if (!mentions[cloud].mirror.empty())
      job.clouds[cloud].mirror = resolveMirror(root, job, cloud, mentions[cloud].mirror);
}

Partition readPartition(Table table, const Job &job) {
  Partition partition;
  for (const std::string &name : table.texts("clouds")) {
    CloudId cloud = resolveCloud(table, "clouds", name, job);
    if (!partition.route.empty() && partition.route.back() == cloud)
      table.fail("clouds", fmt::format("partition.clouds names \"{}\" twice in a row; each "
                                       "segment is in another cloud than the one before",
                                       name));
    partition.route.push_back(cloud);
  }
  partition.cuts = table.texts("cuts");
  if (!partition.route.empty() && !partition.cuts.empty() &&
      partition.cuts.size() + 1 != partition.route.size())
    table.fail("cuts", fmt::format("partition.clouds lists {} segments, which takes {} cuts, but "
                                   "partition.cuts has {}",
                                   partition.route.size(), partition.route.size() - 1,
                                   partition.cuts.size()));
  return partition;
}

} // namespace neb::job
