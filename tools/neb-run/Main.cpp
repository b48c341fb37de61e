// neb-run: runs one cloud's bundle.
#include "machine/Contents.h"
#include "machine/Hardware.h"
#include "runtime/checkpoint/SavedRun.h"
#include "runtime/host/RunCloud.h"
#include "runtime/log/Log.h"
#include "runtime/probe/ProbeCloud.h"
#include "runtime/selftest/SelfTest.h"

#include <CLI/CLI.hpp>

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <ctime>

using namespace neb;

namespace {

constexpr const char *kExamples = R"(Examples:
  neb-run bundles/rented --out runs/rented --listen 0.0.0.0:7400
  neb-run bundles/home --out runs/home --data data --peer rented=gpu.example.org:7400
  neb-run --self-test --device cuda)";

std::atomic<bool> stopRequested = false;
std::atomic<std::time_t> firstSignalTime = 0;

/// A launcher may pass on a Ctrl-C that the terminal has delivered too, so only a later one is
/// the user's second.
void onSignal(int number) {
  std::time_t now = std::time(nullptr);
  if (!stopRequested.exchange(true)) {
    firstSignalTime = now;
  } else if (number == SIGINT && now - firstSignalTime >= 2) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

void addOptions(CLI::App &app, RunOptions &options) {
  app.add_option("BUNDLE", options.bundle, "One cloud's folder from `nebula compile`");
  app.add_option("--out", options.out, "The folder for checkpoints and metrics")->type_name("RUN");
  app.add_option("--data", options.data, "Prepared data, if the bundle holds none")
      ->type_name("DATA");
  app.add_option("--set", options.assignments, "Change a run-time setting, as train.steps=1000")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  CLI::Option *listen =
      app.add_option("--listen", options.listen, "Take connections here")->type_name("HOST:PORT");
  app.add_option("--listen-fd", options.listenDescriptor, "Take them on an inherited socket")
      ->type_name("N")
      ->excludes(listen);
  app.add_option("--peer", options.peers, "Dial this cloud here")
      ->type_name("NAME=HOST:PORT")
      ->allow_extra_args(false);
  app.add_option("--key", options.key, "This cloud's private key, if the bundle holds none")
      ->type_name("FILE");
  app.add_option("--weights", options.weights,
                 "Take the weights that the bundle names from this model folder, not from the hub")
      ->type_name("DIR")
      ->allow_extra_args(false);
  app.add_option("--fetch-to", options.fetchTo, "Keep those weights here, not in BUNDLE/fetched")
      ->type_name("DIR");
  app.add_flag("--fetch", options.onlyFetches, "Only get those weights")->excludes("--out");
  app.add_flag("--reopen", options.reopens,
               "Wait for the other clouds even if this one has finished");
  app.add_option("--replay", options.replay, "Take the codecs that this codecs.jsonl lists")
      ->type_name("FILE");
  app.add_flag("--slow-links", options.slowLinks, "Slow each link to the job's figures");
  app.add_flag("--profile", options.profile, "Write RUN/trace.json, and print where time went");
}

void addProbeOptions(CLI::App &app, ProbeOptions &probe) {
  CLI::Option *file =
      app.add_option("--probe", probe.file, "Only measure the clouds and links, into this file")
          ->type_name("FILE")
          ->excludes("--out", "--data", "--profile");
  app.add_option("--probe-seconds", probe.seconds, "How long to load the device and each link")
      ->type_name("S");
  app.add_option("--probe-bytes", probe.mostBytes, "About the most to send each way over a link")
      ->type_name("N");
  app.add_option("--probe-link", probe.linkEnds, "Only measure the link between these two clouds")
      ->type_name("NAME=PUBLIC_KEY")
      ->expected(2)
      ->excludes(file)
      ->excludes("BUNDLE", "--out");
}

/// What `nebula run` asks of a machine before it sends a bundle there.
void addMachineOptions(CLI::App &app, std::string &device,
                       std::vector<std::filesystem::path> &listed) {
  app.add_option("--describe-machine", device, "Only print, as JSON, the device to train on")
      ->type_name("[DEVICE]")
      ->expected(0, 1)
      ->excludes("BUNDLE");
  app.add_option("--list-contents", listed,
                 "Only print, as JSON, the digests of these files' parts")
      ->type_name("PATH")
      ->excludes("BUNDLE");
}

void addSearchOptions(CLI::App &app, std::vector<std::filesystem::path> &runFolders,
                      CheckpointQuery &query) {
  CLI::Option *search =
      app.add_option("--find-checkpoint", runFolders,
                     "Only print, as JSON, the newest undamaged checkpoint that these runs share")
          ->type_name("RUN")
          ->excludes("BUNDLE");
  app.add_option("--step", query.step, "Find this step instead")->type_name("N")->needs(search);
  app.add_option("--may-be-away", query.mayBeAway, "Take this cloud's newest up to that step")
      ->type_name("NAME")
      ->allow_extra_args(false)
      ->needs(search);
  app.add_flag("--any-cloud", query.anyCloud, "Do without the clouds whose runs are not named")
      ->needs(search);
  app.add_flag("--quick{false}", query.checksDigests, "Do not check the files' digests")
      ->needs(search);
}

/// If a standard stream were left closed, the first file to be opened would take its number, and
/// messages would be written into it.
void fillClosedStreams() {
  for (int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", O_RDWR);
}

Status printPublicKey(const std::filesystem::path &path) {
  NEB_ASSIGN(std::string publicKey, ensureKey(path));
  fmt::print("{}\n", publicKey);
  return {};
}

Status print(const Result<std::string> &text) {
  return text.map([](const std::string &whole) { fmt::print("{}", whole); });
}

Status run(const RunOptions &options, const ProbeOptions &probe) {
  const bool writesNoRun = !probe.file.empty() || options.onlyFetches;
  if (probe.linkEnds.empty() && (options.bundle.empty() || (options.out.empty() && !writesNoRun)))
    return badInput("name a bundle and a folder for the run: neb-run DIR/<cloud> --out RUN");
  std::signal(SIGINT, onSignal);
  std::signal(SIGTERM, onSignal);
  // mpirun passes this one on. It answers the others by killing its ranks, too soon for a save.
  std::signal(SIGUSR1, onSignal);
  // A closed terminal or a file-size limit shows as a failed write, and training goes on.
  std::signal(SIGHUP, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  startLogging();
  if (!probe.linkEnds.empty())
    return probeLink(options, probe, stopRequested);
  if (!probe.file.empty())
    return probeCloud(options, probe, openDevice, stopRequested);
  return runCloud(options, openDevice, stopRequested);
}

int report(const Status &status) {
  if (status)
    return int(ExitStatus::Success);
  if (status.error().status == ExitStatus::StoppedAndSaved)
    logInfo("{}", status.error().message);
  else
    logError(status.error().message);
  return int(status.error().status);
}

} // namespace

int main(int argc, char **argv) {
  fillClosedStreams();
  CLI::App app("Runs one cloud of a compiled job. Clouds start in any order, and the same command "
               "again resumes.",
               "neb-run");
  RunOptions options;
  addOptions(app, options);
  ProbeOptions probe;
  addProbeOptions(app, probe);
  std::vector<std::filesystem::path> searchedRuns;
  CheckpointQuery query;
  addSearchOptions(app, searchedRuns, query);
  std::string describedDevice;
  std::vector<std::filesystem::path> listed;
  addMachineOptions(app, describedDevice, listed);
  std::optional<std::filesystem::path> newKey;
  app.add_option("--keygen", newKey,
                 "Only make a private key, or keep it, and print its public half")
      ->type_name("FILE")
      ->excludes("BUNDLE");
  std::filesystem::path cases;
  std::string testedDevice;
  CLI::Option *selfTest =
      app.add_option("--self-test", cases, "Only run the conformance cases on this machine")
          ->type_name("[DIR]")
          ->expected(0, 1)
          ->excludes("BUNDLE");
  app.add_option("--device", testedDevice, "Test only this device, and fail if it is absent")
      ->type_name("NAME")
      ->needs(selfTest);
  app.footer(kExamples);
  app.set_version_flag("--version", "neb-run " NEBULA_VERSION);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success &request) {
    return app.exit(request);
  } catch (const CLI::ParseError &error) {
    return report(badInput("{}; see neb-run --help", error.what()));
  }
  if (!searchedRuns.empty()) {
    fmt::print("{}", SavedRun(searchedRuns).describeAsJson(query));
    return report({});
  }
  if (app.count("--describe-machine") > 0)
    return report(print(machine::describeHardware(describedDevice)));
  if (!listed.empty())
    return report(print(machine::listContents(listed)));
  if (app.count("--probe-seconds") + app.count("--probe-bytes") > 0 && probe.file.empty() &&
      probe.linkEnds.empty())
    return report(badInput("--probe-seconds and --probe-bytes need --probe or --probe-link"));
  if (*selfTest)
    return report(
        selftest::runSelfTest(cases.empty() ? selftest::usualFolder() : cases, testedDevice));
  return report(newKey ? printPublicKey(*newKey) : run(options, probe));
}
