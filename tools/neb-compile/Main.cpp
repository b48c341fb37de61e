#include "driver/Commands.h"
#include "driver/ModelIdentity.h"
#include "tools/CommandLine.h"

int main(int argc, char **argv) {
  CLI::App app("Compiles a job with ONNX and tensor files to a stage bundle for each cloud.",
               "neb-compile");
  app.set_version_flag("--version", "neb-compile " NEBULA_VERSION);
  neb::JobOptions job;
  neb::OutputOptions outputs;
  std::vector<std::filesystem::path> checkpoints;
  bool printsJob = false;
  bool plans = false;
  bool asJson = false;
  bool prepares = false;
  bool lacksWeights = false;

  neb::addJobOptions(app, app.add_option("JOB", job.file, "The job file")->required(), job);
  CLI::Option *out =
      app.add_option("--out", outputs.folder, "The folder to write")->type_name("DIR");
  CLI::Option *oneCloud =
      app.add_option("--cloud", outputs.cloud, "Writes only this cloud's bundle or data")
          ->type_name("NAME");
  CLI::Option *from =
      app.add_option("--from", outputs.earlierRun,
                     "Carries on the run in these folders, one for each of its clouds")
          ->type_name("RUN")
          ->needs(out);
  app.add_flag("--rehearsal", job.isRehearsal,
               "Needs no data.trust; without it, the bundles run only on one machine")
      ->needs(out);
  app.add_flag("--fetch-weights", job.fetchesWeights,
               "Bundles name a Hugging Face model's weights, and neb-run fetches them");
  // For `nebula train`, which compiles beside a run's bundles before it replaces them.
  app.add_option("--earlier-plan", job.earlierPlan)->group("");
  // For `nebula compile`, which knows the hub's commits and the files that it exported from.
  app.add_option("--origin", job.sourcesNote)->group("");
  // For `nebula prepare`, which takes a cloud's data sets one by one.
  app.add_option("--data-set", outputs.dataSet)->group("");
  CLI::Option *plan = app.add_flag("--plan", plans, "Prints the plan and writes nothing");
  app.add_flag("--json", asJson, "Prints the plan as JSON")->needs(plan);
  app.add_flag("--prepare", prepares, "Writes only the prepared form of .safetensors data")
      ->needs(out)
      ->excludes(from);
  app.add_flag("--print-job", printsJob, "Checks the job and prints it as JSON, with its defaults")
      ->excludes(out, plan);
  app.add_option("--check", checkpoints, "Checks that these checkpoints are of the job's model")
      ->type_name("CHECKPOINT")
      ->excludes(out, plan);
  // For `nebula export --adapter-only`, which may know only the model's shapes.
  app.add_flag("--without-weights", lacksWeights)->group("");
  oneCloud->needs(out);
  plan->excludes(out);

  return neb::runTool(app, argc, argv, [&]() -> neb::Status {
    if (printsJob)
      return neb::printJob(job);
    if (!checkpoints.empty())
      return neb::checkCheckpoints(job, checkpoints, !lacksWeights);
    if (plans) {
      job.isRehearsal = true;
      return neb::printPlan(job, asJson);
    }
    if (outputs.folder.empty())
      return neb::badInput("give --out DIR to compile, or --plan to see what that would do");
    return prepares ? neb::prepareData(job, outputs) : neb::compileJob(job, outputs);
  });
}
