#include "driver/Translate.h"
#include "tools/CommandLine.h"

int main(int argc, char **argv) {
  CLI::App app("Prints an ONNX model, or a whole job, as IR for neb-opt. With --to-onnx, writes "
               "stages as ONNX.",
               "neb-translate");
  std::filesystem::path model, onnxFolder;
  std::vector<std::string> dimensions;
  // No bundle is made, so nothing leaves this machine.
  neb::JobOptions job{.isRehearsal = true};
  neb::PrintOptions printing;

  CLI::Option *modelOption =
      app.add_option("MODEL", model, "An .onnx file; with --to-onnx, IR, or - for standard input");
  app.add_option("--dim", dimensions, "Sizes a symbolic axis; by default 2 rows and lengths of 8")
      ->type_name("NAME=SIZE")
      ->allow_extra_args(false)
      ->needs(modelOption);
  CLI::Option *jobOption =
      app.add_option("--job", job.file, "Imports a job, with its clouds, links, loss and buckets")
          ->type_name("JOB")
          ->excludes(modelOption);
  neb::addJobOptions(app, jobOption, job);
  CLI::Option *outputOption =
      app.add_option("-o", printing.output, "The file to write")->type_name("FILE");
  app.add_flag("--mlir-print-debuginfo", printing.withLocations, "Prints where each op came from");
  app.add_option("--to-onnx", onnxFolder, "Writes each stage as DIR/<graph>/<stage>.onnx")
      ->type_name("DIR")
      ->needs(modelOption)
      ->excludes(outputOption, "--dim");

  app.set_version_flag("--version", "neb-translate " NEBULA_VERSION);
  app.footer("Examples:\n"
             "  neb-translate model.onnx --dim sequence=64\n"
             "  neb-translate --job job.toml | neb-opt --neb-pipeline\n"
             "  neb-translate bundles/rented/stages.mlir --to-onnx stages");

  return neb::runTool(app, argc, argv, [&]() -> neb::Status {
    if (!onnxFolder.empty())
      return neb::exportStages(model, onnxFolder);
    if (!job.file.empty())
      return neb::translateJob(job, printing);
    if (model.empty())
      return neb::badInput("name an .onnx file, or a job with --job");
    return neb::translateModel(model, dimensions, printing);
  });
}
