// The readers of a job's tables. Each reports its faults through its `Table`.
#pragma once

#include "frontends/job/Job.h"
#include "frontends/job/Table.h"

namespace neb::job {

/// `folder` is where relative paths start.
std::filesystem::path resolvePath(const std::filesystem::path &folder, const std::string &text);

Model readModel(Table table, const std::filesystem::path &folder);
/// `job` has its clouds.
Data readData(Table table, const std::filesystem::path &folder, const Job &job);
Training readTraining(Table table);

/// From the table [train]. The data sets are left to `readDataSets`.
std::optional<DataParallel> readStrategy(Table &table);
/// `job` has its training, clouds, links and partition.
void readDataSets(Table &root, const std::filesystem::path &folder, Job &job);
/// Lets a key such as `data.train` find the first of several [[data]].
void locateFirstData(Job &job);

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
