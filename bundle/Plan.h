// What the compiler decided and what that is predicted to cost. docs/reference/formats.md lists the
// fields of plan.json.
#pragma once

#include "frontends/job/Batching.h"

#include <array>

namespace neb::bundle {

struct Plan {
  /// How a step's rows are cut.
  struct Rows {
    int64_t batchSize = 0, microBatches = 0;
    std::vector<job::Bucket> buckets;
  };

  struct Segment {
    std::string device;
    std::optional<std::string> firstWeight;
  };

  /// For each replica.
  struct Device {
    /// Of the finished stages or, near the limit, of their code.
    int64_t memoryBytes = 0;
    /// What the search took it to be, and what the generated code allocates at most.
    int64_t searchedMemoryBytes = 0;
    std::optional<int64_t> compiledMemoryBytes;
    double busySeconds = 0;
    int64_t inFlight = 0;
    bool recomputes = false;
  };

  struct Variables {
    int64_t values = 0;
    std::vector<std::string> names;
  };

  /// How a cloud comes by its starting weights.
  struct Delivery {
    /// In its bundle, from the hub, and on its disk in the end.
    int64_t sentBytes = 0, downloadedBytes = 0, storedBytes = 0;
    /// What `--fetch-weights` would take out of the bundle.
    int64_t fetchableBytes = 0;
    /// From the job's first cloud, if the links on the way state their bandwidth.
    std::optional<double> sendSeconds;

    /// No job says how fast a cloud reaches the hub.
    static constexpr Bandwidth kAssumedDownload{100e6};
    double downloadSeconds() const {
      return 8.0 * downloadedBytes / kAssumedDownload.bitsPerSecond;
    }
  };

  struct Received {
    std::string from, phase, type;
    int64_t bytes = 0;
    /// The inputs that it shows, as they have passed through no weight.
    std::vector<std::string> reveals;
    /// What people are told that it is. Empty for evaluation's, which repeat the forward pass's.
    std::string what;
  };

  /// What a cloud gets of a data set that it does not own.
  struct Exposure {
    std::optional<std::string> data;
    std::vector<std::string> forms;
    bool isShared = false, isTrusted = false;
  };

  enum class Access { None, Shared, Owner };

  struct Cloud {
    std::string name, backend;
    bool isHost = false;
    std::optional<int64_t> threads;
    int64_t replicas = 1;
    double speed = 1;
    Access access = Access::None;
    std::vector<Device> devices;
    std::vector<std::string> hostWork;
    std::vector<std::string> attention; ///< Which kernels run it, if the device has a choice.
    Variables trained, frozen, buffers;
    Delivery delivery;
    std::vector<Received> receives;
    std::vector<Exposure> learns;
    std::optional<std::string> mirrorTo;
    int64_t checkpointBytes = 0;
    /// Of a data-parallel cloud that has no data: the one whose model it shares.
    std::optional<std::string> site;
    /// Of one that has.
    std::optional<int64_t> trainRows;
    Rows rows;

    /// Of each figure, the greatest among its devices.
    Device utmost() const;
  };

  struct Codecs {
    int64_t fromStep = 0;
    std::string forward, backward;
  };

  struct Link {
    std::array<std::string, 2> between;
    std::optional<double> bandwidth, rtt;
    Codecs codecs;
    std::vector<Codecs> phases;
    /// To the second cloud, and to the first.
    std::array<int64_t, 2> bytesPerStep{};
    bool adapts = false;
  };

  struct Model {
    std::string name, cloud;
    std::optional<std::string> data;
    std::vector<std::string> from;
    bool hasLoss = false, getsGradient = false;
    Rows rows;
  };

  struct Alternative {
    std::string changes, to;
    double secondsPerStep = 0;
    int64_t missingMemoryBytes = 0;
    /// Why it was not chosen, if it is faster.
    std::string drawback;
    bool dropsClouds = false;
    std::optional<int64_t> wireBytesPerStep;
  };

  int64_t steps = 0, trainRows = 0, evalRows = 0;
  Rows rows;
  std::string schedule;
  /// Set if the clouds are data-parallel.
  std::optional<int64_t> syncEvery;
  int64_t fragments = 1, syncDelay = 0;
  std::vector<Segment> route;
  /// Empty for a job of one model.
  std::vector<Model> models;
  std::vector<Cloud> clouds;
  std::vector<Link> links;
  double secondsPerStep = 0, secondsPerEvaluation = 0;
  int64_t evaluations = 0;
  std::vector<Alternative> alternatives;
  std::vector<std::string> missingTrust, notes;
  /// Set once it is compiled. `job` is `Job::compiledJson`.
  std::string planHash, jobHash, job;

  int64_t wireBytesPerStep() const;
  /// Earlier copies take only idle time, but a run ends only once its last step is mirrored.
  double secondsForLastMirror() const;
  double secondsInAll() const {
    return steps * secondsPerStep + evaluations * secondsPerEvaluation + secondsForLastMirror();
  }
};

std::string printJson(const Plan &plan);

/// For people: a page, and a few lines on who holds and sees what.
std::string printText(const Plan &plan);
std::string printSummary(const Plan &plan);

} // namespace neb::bundle
