#include "runtime/selftest/SelfTest.h"

#include "runtime/selftest/Cases.h"

#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>
#include <cstring>
#include <set>
#include <sstream>

namespace neb::selftest {
namespace {

namespace fs = std::filesystem;

constexpr const char *kTolerancesFile = "tolerances.txt";
constexpr const char *kLeftOut = "none";

/// More than one, and no divisor of the cases' sizes.
constexpr int kThreads = 3;

Result<Tolerances> readTolerances(const fs::path &path, size_t count) {
  NEB_ASSIGN(std::string text, readFile(path));
  std::istringstream words(text);
  Tolerances tolerances;
  for (std::string word; words >> word;) {
    if (word == kLeftOut)
      tolerances.emplace_back();
    else if (double value = 0;
             std::from_chars(word.data(), word.data() + word.size(), value).ec == std::errc())
      tolerances.emplace_back(value);
  }
  if (tolerances.size() != count)
    return badInput("{} does not fit its {} cases; write the self-test again", path.string(),
                    count);
  return tolerances;
}

std::set<std::string> listNames(const fs::path &folder) {
  std::set<std::string> names;
  std::error_code absent;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder, absent))
    names.insert(entry.path().filename());
  return names;
}

struct Tally {
  size_t passed = 0;
  size_t failed = 0;
  size_t leftOut = 0;
};

/// Runs `work` in a process of its own. A kernel's fault spoils a GPU for the rest of its process,
/// and a crash would end the test, so either would hide what the later groups have to say.
Result<Tally> runApart(const std::function<Tally()> &work) {
  int ends[2];
  if (pipe(ends) != 0)
    return systemFailure("cannot create a pipe: {}", std::strerror(errno));
  std::fflush(stdout);
  pid_t child = fork();
  if (child == 0) {
    Tally tally = work();
    std::fflush(stdout);
    _exit(write(ends[1], &tally, sizeof tally) == sizeof tally ? 0 : 1);
  }
  int problem = errno, status = 0;
  close(ends[1]);
  Tally tally;
  bool isWhole = child > 0 && waitpid(child, &status, 0) == child && status == 0 &&
                 read(ends[0], &tally, sizeof tally) == sizeof tally;
  close(ends[0]);
  if (child < 0)
    return systemFailure("cannot start a process: {}", std::strerror(problem));
  if (WIFSIGNALED(status))
    return systemFailure("its process was ended by a signal ({})", strsignal(WTERMSIG(status)));
  if (!isWhole)
    return systemFailure("its process ended early, with status {}", WEXITSTATUS(status));
  return tally;
}

/// Prints a group's lines. One that cannot run at all counts as one failed case.
Tally report(const std::string &name, const Result<Outcome> &ran) {
  Outcome outcome = ran ? *ran : Outcome{.failures = {ran.error().message}};
  size_t failed = outcome.failures.size();
  if (outcome.passed > 0 || failed > 0)
    fmt::print("{}: {} passed{}\n", name, outcome.passed,
               failed > 0 ? fmt::format(", {} FAILED", failed) : "");
  for (const std::string &failure : outcome.failures)
    fmt::print("  {}\n", failure);
  return {outcome.passed, failed, outcome.leftOut};
}

/// Apart as well, since CUDA does not work in the child of a process that has started it.
Result<bool> isPresent(const fs::path &folder, const std::string &target, std::string_view device) {
  Result<Tally> probed = runApart([&] {
    auto opened = openDevice(device, {folder / target / kEmptyProgram, 1});
    if (!opened)
      fmt::print("{}: absent: {}\n", target, opened.error().message);
    return Tally{.passed = opened ? 1U : 0U};
  });
  if (!probed)
    return systemFailure("cannot open {}: {}", target, probed.error().message);
  return probed->passed > 0;
}

/// Returns how many cases failed.
size_t runTarget(const fs::path &folder, const std::string &target, std::string_view device) {
  Tally all;
  for (fs::path file : listNames(folder / kCasesFolder)) {
    std::string group = file.stem(), name = fmt::format("{} {}", target, group);
    Result<Tally> ran = runApart([&] {
      return report(name, runGroup(device, folder / target / group, folder / kCasesFolder / file));
    });
    Tally tally = ran ? *ran : report(name, tl::unexpected(ran.error()));
    all = {all.passed + tally.passed, all.failed + tally.failed, all.leftOut + tally.leftOut};
  }
  fmt::print("{}: {} cases passed, {} failed{}\n", target, all.passed, all.failed,
             all.leftOut ? fmt::format(", {} left out as they need fp32", all.leftOut) : "");
  return all.failed;
}

} // namespace

Status writeTolerances(const fs::path &programFolder, const Tolerances &tolerances) {
  std::string text;
  for (const std::optional<double> &tolerance : tolerances)
    text += (tolerance ? fmt::format("{}", *tolerance) : kLeftOut) + "\n";
  return writeFile(programFolder / kTolerancesFile, text);
}

Result<Outcome> runGroup(std::string_view device, const fs::path &programFolder,
                         const fs::path &casesFile) {
  NEB_ASSIGN(SafetensorsFile file, SafetensorsFile::open(casesFile));
  NEB_ASSIGN(std::vector<Case> cases, readCases(file));
  NEB_ASSIGN(Tolerances tolerances, readTolerances(programFolder / kTolerancesFile, cases.size()));
  Outcome outcome;
  std::unique_ptr<Device> opened;
  // A program holds only the cases that are not left out.
  for (size_t index = 0, entry = 0; index < cases.size(); ++index) {
    if (!tolerances[index]) {
      ++outcome.leftOut;
      continue;
    }
    if (!opened) {
      NEB_ASSIGN(opened, openDevice(device, {programFolder, kThreads}));
    }
    if (Status status = runCase(*opened, entry++, cases[index], *tolerances[index]); !status)
      outcome.failures.push_back(cases[index].name + ": " + status.error().message);
    else
      ++outcome.passed;
  }
  return outcome;
}

Status runSelfTest(const fs::path &folder, std::string_view device) {
  if (listNames(folder / kCasesFolder).empty())
    return badInput("{} holds no self-test; name a folder that neb-write-self-test wrote",
                    folder.string());
  size_t present = 0, failed = 0;
  std::string targets;
  for (const std::string &target : listNames(folder)) {
    if (std::error_code absent; !fs::exists(folder / target / kEmptyProgram, absent))
      continue;
    targets += (targets.empty() ? "" : ", ") + target;
    std::string kind = target.substr(0, target.find('.'));
    if (!device.empty() && device != kind && device != target)
      continue;
    NEB_ASSIGN(bool opens, isPresent(folder, target, kind));
    if (!opens)
      continue;
    ++present;
    failed += runTarget(folder, target, kind);
  }
  std::fflush(stdout);
  if (failed > 0)
    return systemFailure("the self-test failed in {} case{}", failed, failed == 1 ? "" : "s");
  if (present == 0)
    return badInput("nothing was tested: {} has {}, and this machine runs none{}", folder.string(),
                    targets.empty() ? "no targets" : targets,
                    device.empty() ? "" : fmt::format(" that is \"{}\"", device));
  return {};
}

fs::path usualFolder() {
  std::error_code unknown;
  return fs::read_symlink("/proc/self/exe", unknown).parent_path().parent_path() /
         "share/nebula/self-test";
}

} // namespace neb::selftest
