// The readers of a job's tables. Each reports its faults through its `Table`.
#pragma once

#include "frontends/job/Job.h"
#include "frontends/job/Table.h"

namespace neb::job {

/// `folder` is where relative paths start.
std::filesystem::path resolvePath(const std::filesystem::path &folder, const std::string &text);

/// Reads a key that holds a hub name or a path. Returns the path, or nothing for a hub name.
std::filesystem::path readSource(Table &table, std::string_view name,
                                 const std::filesystem::path &folder);

/// Whether a name can be a folder's, and a part of `--set cloud.NAME.KEY`.
bool isPlainName(std::string_view name);

/// Reads the keys that every model has into `model`, which has its `member`.
void readModel(Table &table, const std::filesystem::path &folder, Model &model);
/// The settings of the PEFT adapter that `model.adapter` names, if any.
std::optional<Lora> readAdapter(Table &table, const std::filesystem::path &folder,
                                const Model &model);

/// Keys that `table` lacks stay as they are in `optimizer`.
Optimizer readOptimizer(Table &table, Optimizer optimizer);
/// The keys of [data] that say where the rows come from.
void readRowSources(Table &table, const std::filesystem::path &folder, Data &data);

/// `job` has its clouds.
Data readData(Table table, const std::filesystem::path &folder, const Job &job);
Training readTraining(Table table);

/// `job` has its training and clouds.
void readModels(Table &root, const std::filesystem::path &folder, Job &job);
/// Checks how the models, data sets and clouds of a whole `job` hang together.
void checkEnsemble(Table &root, const Job &job);

/// Checks `train.keep_best` and `train.patience` against the rest of a whole `job`.
void checkKeepBest(Table &root, const Job &job);

/// From the table [train].
std::optional<DataParallel> readStrategy(Table &table);
/// `job` has its training, models, clouds, links and partition.
void readDataSets(Table &root, const std::filesystem::path &folder, Job &job);

/// Fills in `job.clouds` and `job.links`.
void readTopology(Table &root, Job &job);
/// `job` has its clouds and links.
Partition readPartition(Table table, const Job &job);
/// Fills in `job.plan`, and what was measured of the clouds and links that `job` has.
void readPlanning(Table &root, const std::filesystem::path &folder, Job &job);

/// Looks up the cloud that the key `name` gives as `cloudName`.
CloudId resolveCloud(Table &table, std::string_view name, const std::string &cloudName,
                     const Job &job);

} // namespace neb::job
