#include "runtime/engine/Scheduler.h"
#include "runtime/engine/Memory.h"
#include "test/sim/HashDevice.h"
#include "test/unit/runtime/Expectations.h"

#include <google/protobuf/text_format.h>

namespace neb {
namespace {

/// The first cloud of a pipeline: forward goes out, a gradient comes back, and the weight gradient
/// may wait.
proto::Bundle firstCloud() {
  proto::Bundle bundle;
  google::protobuf::TextFormat::ParseFromString(R"(
    graphs {
      values [{}, {}, {}, {}]
      stages { name: "F" priority: 1 results: [0, 1] }
      stages { name: "B" priority: 0 operands: [2] results: [3] }
      stages { name: "W" priority: 2 operands: [1, 3] }
      sends { id: 0 value: 0 peer: 1 }
      receives { id: 1 value: 2 peer: 1 }
    }
    graphs { kind: UPDATE stages { name: "U" } })",
                                                &bundle);
  return bundle;
}

class SchedulerTest : public testing::Test {
protected:
  void open(size_t inFlight, size_t microBatches, uint64_t credit = 1000) {
    program.inFlight = {inFlight};
    scheduler.emplace(program, devices);
    std::vector<uint32_t> graphs(microBatches, 0);
    graphs.push_back(1);
    must(scheduler->open(graphs));
    scheduler->grantCredit();
    scheduler->receiveCredit(1, credit);
  }

  Status deliverGradient(uint64_t task, uint32_t transfer = 1, CloudId peer = 1) {
    proto::Tensors message;
    message.set_task(task);
    message.add_tensors()->set_transfer(transfer);
    return scheduler->deliver(peer, message);
  }

  /// Runs all that can run, and gives the order.
  std::string drain(bool mayUpdate = true) {
    std::string order;
    while (std::optional<Firing> firing = must(scheduler->next(/*rank=*/0, mayUpdate))) {
      order += fmt::format("{}{} ", firing->stage->stage->name(), firing->task);
      must(scheduler->finish(*firing));
    }
    return order;
  }

  proto::Bundle bundle = firstCloud();
  Program program{bundle};
  sim::HashDevice device{bundle};
  std::vector<Device *> devices{&device};
  std::optional<Scheduler> scheduler;
};

TEST_F(SchedulerTest, KeepsMicroBatchesInFlightAndDefersWeightGradients) {
  open(/*inFlight=*/3, /*microBatches=*/4);
  EXPECT_EQ(drain(), "F0 F1 F2 ");
  must(deliverGradient(0));
  must(deliverGradient(1));
  EXPECT_EQ(drain(), "B0 B1 W0 F3 W1 ");
}

TEST_F(SchedulerTest, RunsEachStageInMicroBatchOrder) {
  open(2, 2);
  drain();
  must(deliverGradient(1));
  EXPECT_EQ(drain(), "");
  must(deliverGradient(0));
  EXPECT_EQ(drain(/*mayUpdate=*/false), "B0 B1 W0 W1 ");
  EXPECT_EQ(drain(), "U2 ");
  EXPECT_TRUE(scheduler->drained());
}

TEST_F(SchedulerTest, SendsOnlyWithCredit) {
  open(4, 4, /*credit=*/2);
  EXPECT_EQ(drain(), "F0 F1 ");
  scheduler->receiveCredit(1, 3);
  EXPECT_EQ(drain(), "F2 ");
}

TEST_F(SchedulerTest, HoldsAValueOnlyWhileItHasReaders) {
  open(8, 8);
  drain();
  for (int task = 0; task < 8; ++task) {
    must(deliverGradient(task));
    drain();
  }
  // Eight saved activations, and one each of what is sent, received and handed to "W".
  EXPECT_EQ(device.allocations, 8U + 3);
}

TEST_F(SchedulerTest, CanFillAllOfThePlannedMemory) {
  open(8, 8);
  drain();
  for (int task = 0; task < 8; ++task)
    must(deliverGradient(task));
  drain();
  bundle.set_in_flight(8);
  // Eight of each of the two values that wait for "W", one sent, one received, and no variables.
  EXPECT_EQ(device.peakBytes, (8 + 8 + 1 + 1) * kTensorAlignment);
  EXPECT_EQ(plannedTensorBytes(bundle), std::vector{device.peakBytes + kTensorAlignment});
}

TEST_F(SchedulerTest, WaitsForTheNextDeviceToCopy) {
  google::protobuf::TextFormat::ParseFromString(R"(
    in_flight_by_device: [2, 8]
    graphs {
      values [{}, {}]
      stages { name: "F" results: [0] }
      stages { name: "C" device: 1 copies_from: 0 operands: [0] results: [1] }
    })",
                                                &bundle);
  Program pipeline(bundle);
  devices.push_back(&device);
  scheduler.emplace(pipeline, devices);
  must(scheduler->open({0, 0, 0, 0}));
  EXPECT_EQ(drain(), "F0 F1 ");
  must(scheduler->finish(*must(scheduler->next(/*rank=*/1, true))));
  EXPECT_EQ(drain(), "F2 ");
  scheduler.reset();
}

TEST_F(SchedulerTest, RefusesWhatNoPeerWouldSend) {
  open(1, 3);
  EXPECT_FALSE(deliverGradient(0, /*transfer=*/7));
  EXPECT_FALSE(deliverGradient(0, 1, /*peer=*/2));
  EXPECT_FALSE(deliverGradient(1000));
  for (int task : {0, 2}) {
    EXPECT_TRUE(deliverGradient(task));
    EXPECT_FALSE(deliverGradient(task));
  }
}

} // namespace
} // namespace neb
