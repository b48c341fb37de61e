#include "passes/compress/ErrorMeter.h"

#include "passes/Passes.h"
#include "passes/Stages.h"

#include <cfloat>

using namespace mlir;

namespace neb {

void ErrorMeter::record(Builder &sender, TransferOp transfer, Value squaredError,
                        Value squaredSignal) {
  Place place = placeOf(transfer.getInput());
  std::string name = fmt::format("{}{}.{}.{}", kCodecErrorPrefix,
                                 place.phase == Phase::Forward ? "forward" : "backward",
                                 transfer.getSource().str(), transfer.getTarget().str());
  std::string stage = fmt::format("{}.{}", stringifyEnum(place.phase).str(), place.segment);
  Sums &sums = gauges[transfer.getSource()][name][stage];
  if (!sums.error) {
    std::string stem = fmt::format("neb.codec.{}.{}", stage, transfer.getTarget().str());
    sums = {declare(stem + ".error", transfer), declare(stem + ".signal", transfer)};
  }
  sender.create<AccumulateOp>(squaredError, sums.error.getName());
  sender.create<AccumulateOp>(squaredSignal, sums.signal.getName());
}

VariableOp ErrorMeter::declare(const Twine &name, TransferOp transfer) {
  OpBuilder ops(module.getContext());
  auto variable = VariableOp::create(ops, transfer.getLoc(), VariableKind::Accumulator, name.str(),
                                     RankedTensorType::get({}, ops.getF32Type()),
                                     transfer.getSourceAttr(), nullptr);
  symbols.insert(variable, Block::iterator(*module.getOps<GraphOp>().begin()));
  return variable;
}

Value ErrorMeter::readRelativeError(Builder &b, const Gauge &gauge) {
  Value zero = b.splat({}, b.ops.getF32Type(), 0), error = zero, signal = zero;
  auto take = [&](VariableOp sum) {
    Value value = b.read(sum);
    b.create<WriteOp>(zero, sum.getName());
    return value;
  };
  for (const Sums &sums : llvm::make_second_range(gauge)) {
    error = b.add(error, take(sums.error));
    signal = b.add(signal, take(sums.signal));
  }
  return b.unary(UnaryKind::Sqrt, b.div(error, b.max(signal, FLT_MIN)));
}

void ErrorMeter::report() {
  for (GraphOp update : graphsOf(module, GraphMode::Update)) {
    for (const auto &[device, outputs] : gauges) {
      StageOp stage = firstStageOf(update, device);
      OpBuilder ops(stage.getBody()->getTerminator());
      Builder b(ops, stage.getLoc());
      SmallVector<Value> errors;
      for (const Gauge &gauge : llvm::make_second_range(outputs))
        errors.push_back(readRelativeError(b, gauge));
      cast<YieldOp>(stage.getBody()->back()).getValuesMutable().append(errors);
      ValueRange results =
          retypeStage(stage, stage.getResults()).getResults().take_back(errors.size());
      ops.setInsertionPointToEnd(update.getBody());
      for (auto [name, error] : llvm::zip(llvm::make_first_range(outputs), results))
        b.create<OutputOp>(name, error);
    }
  }
}

} // namespace neb
