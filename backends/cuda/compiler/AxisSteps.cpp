// The steps that must walk one axis in order: scatter, running sums and scans of matrices. They
// use no atomics, whose order would change from run to run.
#include "backends/cuda/compiler/StepWriter.h"

namespace neb::cuda {
namespace {

/// A dense tensor seen as [outer, size, inner].
struct Axis {
  Axis(const View &view, int64_t axis)
      : outer(fusion::product(fusion::Sizes(view.shape).take_front(axis))), size(view.shape[axis]),
        inner(fusion::product(fusion::Sizes(view.shape).drop_front(axis + 1))) {}
  int64_t outer, size, inner;
};

/// One pass of a merge sort, which joins each `kWays` sorted runs of `length` keys. A key's place
/// is the number of smaller ones among those runs. The first pass reads indices.
constexpr int64_t kWays = 16;
void writeMerge(StepWriter &step, const View &from, const View &to, int64_t length) {
  int64_t count = to.elements();
  step.launchEach("merge", count, [&](Code &code, const Reg &own) {
    Array source = code.buffer(from.place, code.i64);
    auto keyAt = [&](const Reg &position) {
      return length == 1 ? source.load(position) << kPositionBits | position
                         : source.load(position);
    };
    Reg run = code.parameter(length, code.i64), key = keyAt(own);
    Reg first = own - own % (run * kWays);
    Reg last = min(first + run * kWays, code.parameter(count, code.i64));
    Regs place = code.loop(first, last, run, {first}, [&](const Reg &start, const Regs &before) {
      Regs bounds = code.repeat({start, min(start + run, last)}, [&](const Regs &now) {
        Reg middle = (now[0] + now[1]) >> 1, isSmaller = keyAt(middle) < key;
        Reg low = select(isSmaller, middle + 1, now[0]), high = select(isSmaller, now[1], middle);
        return Regs{low, high, low < high};
      });
      return Regs{before[0] + (bounds[0] - start)};
    });
    code.buffer(to.place, code.i64).store(place[0], key);
  });
}

} // namespace

View writeSortedKeys(StepWriter &step, View keys) {
  int64_t count = keys.elements();
  View buffers[] = {step.temporary(keys.element, count), step.temporary(keys.element, count)};
  int64_t length = 1;
  for (int pass = 0; pass == 0 || length < count; ++pass, length *= kWays) {
    writeMerge(step, keys, buffers[pass % 2], length);
    keys = buffers[pass % 2];
  }
  return keys;
}

static Reg combine(ScatterKind kind, const Reg &old, const Reg &update) {
  switch (kind) {
  case ScatterKind::Add:
    return old + update;
  case ScatterKind::Mul:
    return old * update;
  case ScatterKind::Max:
    return max(old, update);
  case ScatterKind::Min:
    return min(old, update);
  case ScatterKind::Replace:
    return update;
  }
  llvm_unreachable("unknown scatter");
}

/// A thread for each element of each update. That of a slice's first update applies them all.
void writeScatter(StepWriter &step, ScatterOp op, const Operands &operands) {
  // A padding token may have thousands of updates, so several are fetched at once.
  constexpr int kBatch = 8;
  const View &target = operands.outputs[0];
  Axis axis(target, op.getAxis());
  View sorted = writeSortedKeys(step, operands.inputs[0]);
  step.launchEach("scatter", operands.inputs[1].elements(), [&](Code &code, const Reg &thread) {
    Reg count = code.parameter(sorted.elements(), code.i64);
    Reg inner = thread % axis.inner, own = thread / axis.inner % count;
    Reg outer = thread / axis.inner / count;
    Array keys = code.buffer(sorted.place, code.i64);
    Reg index = indexOf(keys.load(own));
    code.when(indexOf(keys.loadIf(own > 0, own - 1, -1)) != index, [&] {
      Array updates = code.buffer(operands.inputs[1].place, target.element) +
                      (outer * count * axis.inner + inner);
      Array element = code.buffer(target.place, target.element) +
                      ((outer * code.parameter(axis.size, code.i64) + index) * axis.inner + inner);
      Regs state = code.repeat({element.load(0), own}, [&](const Regs &now) {
        Regs batch, belongs, fetched;
        for (int i = 0; i < kBatch; ++i)
          batch.push_back(keys.loadIf(now[1] + i < count, now[1] + i, -1));
        for (const Reg &key : batch) {
          belongs.push_back(indexOf(key) == index);
          fetched.push_back(updates.loadIf(belongs.back(), positionOf(key) * axis.inner));
        }
        Reg value = now[0];
        for (int i = 0; i < kBatch; ++i)
          value = select(belongs[i], combine(op.getKind(), value, fetched[i]), value);
        return Regs{value, now[1] + kBatch, belongs.back()};
      });
      element.store(0, state[0]);
    });
  });
}

/// A warp walks a line whose elements are adjacent. Else a thread does, beside its neighbours.
void writeCumsum(StepWriter &step, CumsumOp op, const Operands &operands) {
  const View &target = operands.outputs[0];
  Axis axis(target, op.getAxis());
  int lanes = axis.inner == 1 ? kWarpSize : 1;
  step.launchEach("cumsum", axis.outer * axis.inner * lanes, [&](Code &code, const Reg &thread) {
    Reg size = code.parameter(axis.size, code.i64), line = thread / lanes, lane = thread % lanes;
    Array elements = code.buffer(target.place, target.element) +
                     (line / axis.inner * size * axis.inner + line % axis.inner);
    Reg zero = code.constant(target.element, 0);
    code.loop(0, size, lanes, {zero}, [&](const Reg &first, const Regs &carry) {
      Reg position = first + lane, inside = position < size;
      Reg offset = (op.getReverse() ? size - 1 - position : position) * axis.inner;
      Reg sum = elements.loadIf(inside, offset);
      for (int distance = 1; distance < lanes; distance *= 2) {
        Reg earlier = code.shuffle(sum, (lane - distance).to(code.i32) & (kWarpSize - 1));
        sum = select(lane >= distance, earlier + sum, sum);
      }
      sum = carry[0] + sum;
      elements.storeIf(inside, offset, sum);
      return Regs{lanes > 1 ? code.shuffle(sum, lanes - 1) : sum};
    });
  });
}

void writeMatrixScan(StepWriter &step, MatrixScanOp op, const Operands &operands) {
  const View &terms = operands.outputs[0];
  int64_t count = terms.shape[1], direction = op.getReverse() ? -1 : 1;
  for (int64_t done = 1; done < count; ++done) {
    int64_t index = op.getReverse() ? count - 1 - done : done;
    View factor = operands.inputs[0].part(1, index, 1);
    step.multiply(op.getReverse() ? factor.transposed() : factor,
                  terms.part(1, index - direction, 1), terms.part(1, index, 1),
                  /*accumulate=*/true);
  }
}

} // namespace neb::cuda
