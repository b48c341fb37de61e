#include "runtime/selftest/SelfTest.h"

#include "runtime/selftest/Cases.h"

#include <charconv>
#include <cstdio>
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

/// Returns how many cases failed. A group that cannot run at all counts as one.
size_t runTarget(const fs::path &folder, const std::string &target, std::string_view device) {
  Outcome all;
  for (fs::path file : listNames(folder / kCasesFolder)) {
    std::string group = file.stem();
    Result<Outcome> ran = runGroup(device, folder / target / group, folder / kCasesFolder / file);
    Outcome outcome = ran ? *ran : Outcome{.failures = {ran.error().message}};
    if (outcome.passed > 0 || !outcome.failures.empty())
      fmt::print("{} {}: {} passed{}\n", target, group, outcome.passed,
                 outcome.failures.empty() ? ""
                                          : fmt::format(", {} FAILED", outcome.failures.size()));
    for (const std::string &failure : outcome.failures) {
      fmt::print("  {}\n", failure);
      all.failures.push_back(failure);
    }
    all.passed += outcome.passed;
    all.leftOut += outcome.leftOut;
    std::fflush(stdout);
  }
  fmt::print("{}: {} cases passed, {} failed{}\n", target, all.passed, all.failures.size(),
             all.leftOut ? fmt::format(", {} left out as they need fp32", all.leftOut) : "");
  return all.failures.size();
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
    if (auto opened = openDevice(kind, {folder / target / kEmptyProgram, 1}); !opened) {
      fmt::print("{}: absent: {}\n", target, opened.error().message);
      continue;
    }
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
