// Writes the ops that describe a job's clouds, links and data sets.
#pragma once

#include "frontends/job/Job.h"
#include "ir/Ops.h"

namespace neb::job {

/// Each op is located at its line of the job.
class JobBuilder {
public:
  JobBuilder(mlir::ModuleOp module, const Job &job)
      : ops(mlir::OpBuilder::atBlockEnd(module.getBody())), job(job) {}

  /// Adds so many of its devices and, between several, a link without codecs.
  void addCloud(CloudId id, DataAccess access, int64_t devices);
  void addLink(size_t index, const Link &link);
  void addDataSet(const Data &data, int64_t batchSize);
  void addMirrors();
  /// What parts that are compiled apart have between them: the clouds, the links and any exchange.
  void addSurroundings();

protected:
  mlir::Location at(std::string_view key);
  mlir::FlatSymbolRefAttr symbolOf(CloudId cloud);
  mlir::ArrayAttr textsAttr(llvm::ArrayRef<std::string> texts);

  mlir::OpBuilder ops;
  const Job &job;
};

} // namespace neb::job
