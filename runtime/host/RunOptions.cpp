#include "runtime/host/RunOptions.h"

#include "runtime/net/Rehearsal.h"
#include "support/Names.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace neb {
namespace {

template <typename T>
Result<T> placed(Result<T> result, std::string_view flag, std::string_view argument) {
  if (!result)
    result.error().message = fmt::format("{} {}: {}", flag, argument, result.error().message);
  return result;
}

Result<std::pair<std::string, std::string>> splitAssignment(const std::string &text,
                                                            std::string_view form) {
  size_t equals = text.find('=');
  if (equals == std::string::npos)
    return badInput("write it as {}", form);
  std::string value = text.substr(equals + 1);
  if (value.size() >= 2 && value.front() == '"' && value.back() == '"')
    value = value.substr(1, value.size() - 2);
  return std::pair(text.substr(0, equals), value);
}

Result<CloudId> findCloud(const proto::Bundle &bundle, std::string_view name) {
  std::vector<std::string> names;
  for (const proto::Cloud &cloud : bundle.clouds())
    names.push_back(cloud.name());
  auto found = std::ranges::find(names, name);
  if (found == names.end())
    return badInput("the job has no cloud \"{}\"{}", name, suggestNearest(name, names));
  return CloudId(found - names.begin());
}

Status setCloudKey(proto::Bundle &bundle, std::string_view name, std::string_view key,
                   const std::string &value) {
  NEB_ASSIGN(CloudId cloud, findCloud(bundle, name));
  if (key == "address") {
    if (!value.empty())
      NEB_TRY(parseAddress(value));
    bundle.mutable_clouds(int(cloud))->set_address(value);
    return {};
  }
  uint16_t threads = 0;
  auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), threads);
  if (error != std::errc() || *end != '\0' || threads == 0)
    return badInput("threads must be a whole number from 1 to 65535");
  // Another cloud's threads are accepted, so that all clouds can take the same flags.
  if (cloud == bundle.cloud())
    bundle.set_threads(threads);
  return {};
}

Status assign(const std::string &text, proto::Bundle &bundle, RunSettings &settings) {
  NEB_ASSIGN(auto assignment, splitAssignment(text, "KEY=VALUE"));
  auto &[key, value] = assignment;
  size_t firstDot = key.find('.'), lastDot = key.rfind('.');
  std::string table = key.substr(0, firstDot), leaf = key.substr(lastDot + 1);
  if (table == "train" && firstDot == lastDot && std::ranges::count(runSettingKeys(), leaf) > 0)
    return setRunSetting(settings, leaf, value);
  if (table == "cloud" && firstDot != lastDot && (leaf == "address" || leaf == "threads"))
    return setCloudKey(bundle, key.substr(firstDot + 1, lastDot - firstDot - 1), leaf, value);

  std::vector<std::string> keys = {"cloud.NAME.address", "cloud.NAME.threads"};
  for (const std::string &setting : runSettingKeys())
    keys.push_back("train." + setting);
  return badInput("{} is not a run-time setting, so it can change only by compiling again; neb-run "
                  "takes {}",
                  key, fmt::join(keys, ", "));
}

Status addPeer(const std::string &text, const proto::Bundle &bundle, NetworkOptions &network) {
  NEB_ASSIGN(auto assignment, splitAssignment(text, "NAME=HOST:PORT"));
  NEB_ASSIGN(CloudId peer, findCloud(bundle, assignment.first));
  if (!findLink(bundle, bundle.cloud(), peer))
    return badInput("no link joins this cloud to cloud \"{}\"", assignment.first);
  NEB_ASSIGN(network.dial[peer], parseAddress(assignment.second));
  return {};
}

Status useJobAddresses(const proto::Bundle &bundle, bool dialToo, NetworkOptions &network) {
  const std::string &own = bundle.clouds(int(bundle.cloud())).address();
  if (!network.listen && !network.listenDescriptor && !own.empty()) {
    NEB_ASSIGN(network.listen, parseAddress(own));
    network.listenIsPublic = true;
  }
  for (CloudId peer : peersOf(bundle)) {
    const std::string &address = bundle.clouds(int(peer)).address();
    if (dialToo && !address.empty()) {
      NEB_ASSIGN(network.dial[peer], parseAddress(address));
    }
  }
  return {};
}

/// The handshake would refuse another machine too, but only once both ends are up.
Status checkConfined(const RunOptions &options, const NetworkOptions &network) {
  std::vector<Address> addresses;
  if (network.listen)
    addresses.push_back(*network.listen);
  for (const auto &[peer, address] : network.dial)
    addresses.push_back(address);
  auto outside = std::ranges::find_if_not(addresses, isLoopback);
  if (outside == addresses.end())
    return {};
  return badInput("{}: is a rehearsal's bundle, which runs only on loopback and not at {}; for "
                  "real clouds, compile the job with `nebula compile`, which shows the data.trust "
                  "that it needs",
                  options.bundle.string(), outside->text());
}

Result<PrivateKey> readOwnKey(const RunOptions &options, const proto::Bundle &bundle) {
  for (const proto::Cloud &cloud : bundle.clouds())
    if (!isPublicKeyText(cloud.public_key()))
      return badInput("{}: has no public key for cloud \"{}\"; compile the job again",
                      options.bundle.string(), cloud.name());
  const proto::Cloud &own = bundle.clouds(int(bundle.cloud()));
  std::filesystem::path path = options.key.value_or(options.bundle / kBundleKeyFile);
  Result<PrivateKey> key = readPrivateKey(path);
  if (key && publicKeyText(**key) == own.public_key())
    return key;
  return badInput("{}; name the private key of cloud \"{}\" with --key",
                  key ? path.string() + ": is not the key that the job was compiled with"
                      : key.error().message,
                  own.name());
}

} // namespace

Result<RunSettings> applyAssignments(const std::vector<std::string> &assignments,
                                     proto::Bundle &bundle) {
  RunSettings settings;
  for (const auto &[key, text] : bundle.settings())
    NEB_TRY(setRunSetting(settings, key, text));
  for (const std::string &text : assignments)
    NEB_TRY(placed(assign(text, bundle, settings), "--set", text));
  return settings;
}

Result<NetworkOptions> chooseNetwork(const RunOptions &options, const proto::Bundle &bundle) {
  NetworkOptions network{.listenDescriptor = options.listenDescriptor,
                         .slowLinks = options.slowLinks};
  if (options.listen) {
    NEB_ASSIGN(network.listen, placed(parseAddress(*options.listen), "--listen", *options.listen));
  }
  for (const std::string &text : options.peers)
    NEB_TRY(placed(addPeer(text, bundle, network), "--peer", text));
  std::vector<CloudId> peers = peersOf(bundle);
  if (peers.empty())
    return network;

  bool hasFlags = network.listen || network.listenDescriptor || !network.dial.empty();
  if (network.dial.size() < peers.size())
    NEB_TRY(useJobAddresses(bundle, /*dialToo=*/!hasFlags, network));
  for (CloudId peer : peers)
    if (!network.dial.contains(peer) && !network.listen && !network.listenDescriptor)
      return badInput("the link to cloud \"{0}\" has no listening end; give one of its clouds an "
                      "address in the job, or start this one with --listen HOST:PORT or --peer "
                      "{0}=HOST:PORT",
                      bundle.clouds(int(peer)).name());
  if (bundle.is_confined())
    NEB_TRY(checkConfined(options, network));
  NEB_ASSIGN(network.key, readOwnKey(options, bundle));
  return network;
}

} // namespace neb
