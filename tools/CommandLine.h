// Parsing and exit statuses for the compiler's tools.
#pragma once

#include "driver/Options.h"
#include "support/Error.h"

#include <CLI/CLI.hpp>

namespace neb {

/// Adds the options that qualify the job that `job` names.
inline void addJobOptions(CLI::App &app, CLI::Option *job, JobOptions &options) {
  app.add_option("--set", options.overrides, "Overrides a key of the job, as in train.steps=10")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false)
      ->needs(job);
  app.add_option("--onnx", options.onnxFiles, "The export of a Hugging Face model of the job")
      ->type_name("[NAME=]FILE")
      ->allow_extra_args(false)
      ->needs(job);
  // For `nebula`, which knows where the files are that its exports name.
  app.add_option("--checkpoint", options.checkpoints)->allow_extra_args(false)->group("");
  app.add_option("--hub", options.hubModels)->allow_extra_args(false)->group("");
  app.add_option("--data", options.dataFolder, "Prepared data, or a folder with only its manifest")
      ->type_name("DATA")
      ->needs(job);
}

/// Parses the command line, runs `command` and returns the exit status.
inline int runTool(CLI::App &app, int argc, char **argv, const std::function<Status()> &command) {
  Status status;
  try {
    app.parse(argc, argv);
    status = command();
  } catch (const CLI::Success &request) {
    return app.exit(request);
  } catch (const CLI::ParseError &fault) {
    status = badInput("{}; see {} --help", fault.what(), app.get_name());
  } catch (const std::exception &fault) {
    status = systemFailure("{}", fault.what());
  }
  if (status)
    return 0;
  fmt::print(stderr, "error: {}\n", status.error().message);
  return static_cast<int>(status.error().status);
}

} // namespace neb
