#include "frontends/job/Job.h"

#include <CLI/CLI.hpp>

int main(int argc, char **argv) {
  CLI::App app("Compiles a job to a stage bundle for each cloud.", "neb-compile");
  std::filesystem::path file;
  std::vector<std::string> overrides;
  app.add_option("job", file, "The job file")->required();
  app.add_option("--set", overrides, "Overrides a key of the job")->allow_extra_args(false);
  bool printsJob = false;
  app.add_flag("--print-job", printsJob, "Checks the job and prints it as JSON")->required();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError &error) {
    return app.exit(error) == 0 ? 0 : static_cast<int>(neb::ExitStatus::BadInput);
  }
  neb::Result<neb::job::Job> job = neb::job::readJob(file, overrides);
  if (!job) {
    fmt::print(stderr, "error: {}\n", job.error().message);
    return static_cast<int>(job.error().status);
  }
  fmt::print("{}\n", job->json);
}
