#include "backends/reference/Interpreter.h"

using namespace mlir;

namespace neb {

Result<NamedTensors> Interpreter::run(GraphOp graph, const NamedTensors &inputs) {
  Values values;
  NamedTensors outputs;
  for (Operation &op : *graph.getBody()) {
    if (auto input = dyn_cast<InputOp>(op)) {
      auto given = inputs.find(input.getName().str());
      if (given == inputs.end() || given->second.type != input.getType())
        return badInput("input \"{}\" is missing or has another type than the graph's",
                        input.getName().str());
      values[input] = std::make_unique<Tensor>(given->second);
    } else if (auto output = dyn_cast<OutputOp>(op)) {
      outputs.insert_or_assign(output.getName().str(), *values[output.getValue()]);
    } else {
      NEB_TRY(step(&op, values));
    }
  }
  return outputs;
}

Result<Tensors> Interpreter::run(StageOp stage, ArrayRef<Tensor> arguments) {
  Block &body = *stage.getBody();
  Values values;
  for (auto [argument, value] : llvm::zip_equal(body.getArguments(), arguments))
    values[argument] = std::make_unique<Tensor>(value);
  for (Operation &op : body.without_terminator())
    NEB_TRY(step(&op, values));
  Tensors results;
  for (Value result : body.getTerminator()->getOperands())
    results.push_back(*values[result]);
  return results;
}

Status Interpreter::step(Operation *op, Values &values) {
  SmallVector<const Tensor *> operands;
  for (Value operand : op->getOperands())
    operands.push_back(values[operand].get());
  NEB_ASSIGN(Tensors results, compute(op, operands));
  for (auto [result, value] : llvm::zip_equal(op->getResults(), results))
    values[result] = std::make_unique<Tensor>(std::move(value));
  return {};
}

Result<Tensors> Interpreter::compute(Operation *op, ArrayRef<const Tensor *> operands) {
  if (isa<TransferOp>(op))
    return Tensors{*operands.front()};
  if (auto stage = dyn_cast<StageOp>(op))
    return run(stage, llvm::to_vector_of<Tensor, 0>(llvm::make_pointee_range(operands)));
  if (auto read = dyn_cast<ReadOp>(op))
    return Tensors{variable(read.getVariable(), read.getType())};
  if (auto write = dyn_cast<WriteOp>(op)) {
    variable(write.getVariable(), write.getValue().getType()) = *operands.front();
    return Tensors();
  }
  if (auto accumulate = dyn_cast<AccumulateOp>(op)) {
    Tensor &total = variable(accumulate.getVariable(), accumulate.getValue().getType());
    for (auto [sum, term] : llvm::zip(total.reals, operands.front()->reals))
      sum += term;
    for (auto [sum, term] : llvm::zip(total.integers, operands.front()->integers))
      sum += term;
    total.fitToType();
    return Tensors();
  }
  return evaluate(op, operands);
}

Tensor &Interpreter::variable(StringRef name, Type type) {
  return variables.try_emplace(name.str(), type).first->second;
}

} // namespace neb
