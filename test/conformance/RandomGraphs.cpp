// Seeded random stages, against the mistakes that no written case foresees: a wrong fusion, a
// stride, a buffer reused too early. All values are small integers held as floats, so every order
// of arithmetic gives the same bits.
#include "test/conformance/Suite.h"

#include <numeric>
#include <random>

namespace neb::conformance {
namespace {

using mlir::Value;

class GraphMaker {
public:
  GraphMaker(Suite &suite, unsigned seed) : suite(suite), random(seed) {}

  void addCase(llvm::StringRef name) {
    constexpr int64_t kSizes[] = {1, 2, 3, 4, 8, 11, 16, 20, 32};
    Shape shape(below(5));
    for (auto [axis, size] : llvm::enumerate(shape))
      size = kSizes[below(axis + 2 < shape.size() ? 4 : std::size(kSizes))];
    auto type = mlir::RankedTensorType::get(shape, mlir::Float32Type::get(&suite.context));
    Case &test = suite.add(name, {type, type}, [&](Builder &builder, mlir::ValueRange arguments) {
      b = &builder;
      pool.assign(arguments.begin(), arguments.end());
      return build(type);
    });
    test.variableDraw = {.range = std::pair(-7, 7), .step = 1};
    test.draws.assign(2, test.variableDraw);
    test.tolerance = 0;
  }

private:
  int64_t below(size_t limit) { return static_cast<int64_t>(random() % limit); }
  Value any() { return pool[pool.size() - 1 - below(below(2) ? 2 : pool.size())]; }

  /// A value that broadcasts to the shape of `like`.
  Value partner(Value like) {
    for (int tries = 0; tries < 20; ++tries)
      if (Value other = any(); broadcastShapes(shapeOf(like), shapeOf(other)) == shapeOf(like))
        return other;
    return like;
  }

  /// Brings a value back to the range from -7 to 8, and keeps its low bits.
  Value wrapped(Value x) {
    Value bits = b->binary(BinaryKind::And, b->convert(x, b->ops.getI32Type()), 15);
    return b->sub(b->convert(bits, elementTypeOf(x)), 7);
  }

  llvm::SmallVector<Value> build(mlir::RankedTensorType type) {
    llvm::SmallVector<VariableOp> states;
    for (int64_t count = below(3); count > 0; --count)
      pool.push_back(b->read(states.emplace_back(suite.addVariable(VariableKind::State, type))));
    for (int64_t count = 4 + below(14); count > 0; --count) {
      Value x = any();
      Value made = rankOf(x) == 0 || below(5) < 2 ? arithmetic(x) : structure(x, below(rankOf(x)));
      if (sizeOf(made) <= 20000)
        pool.push_back(made);
    }
    for (VariableOp state : states)
      b->create<WriteOp>(b->broadcast(partner(pool.front()), type.getShape()), state.getSymName());
    for (int64_t count = below(3); count > 0; --count) {
      Value x = any();
      x = rankOf(x) >= 2 && below(2) ? b->matmul(x, x, true) : x;
      VariableOp sum = suite.addVariable(VariableKind::Accumulator, x.getType());
      b->create<AccumulateOp>(x, sum.getSymName());
      if (below(2))
        b->create<AccumulateOp>(b->broadcast(partner(x), shapeOf(x)), sum.getSymName());
    }
    return {any(), any()};
  }

  Value arithmetic(Value x) {
    switch (below(4)) {
    case 0:
      return wrapped(b->mul(x, partner(x)));
    case 1:
      return b->max(b->unary(UnaryKind::Neg, x), partner(x));
    case 2: {
      Value condition = b->compare(Predicate::Lt, x, partner(x));
      return b->select(condition, partner(x), x);
    }
    default:
      return wrapped(b->add(x, partner(x)));
    }
  }

  Value structure(Value x, int64_t axis) {
    Shape shape(shapeOf(x)), starts(shape.size(), 0), steps(shape.size(), 1);
    int64_t size = shape[axis];
    switch (below(12)) {
    case 0:
      return b->sub(x, b->reduce(below(2) ? ReduceKind::Max : ReduceKind::Min, x, -1));
    case 1:
      return wrapped(b->mul(wrapped(b->sum(x, -1)), x));
    case 2: {
      Shape axes = llvm::filter_to_vector<4>(
          llvm::seq(rankOf(x)), [&](int64_t other) { return other == axis || below(2); });
      return wrapped(b->reduce(below(3) ? ReduceKind::Sum : ReduceKind::Max, x, axes));
    }
    case 3:
      std::iota(starts.begin(), starts.end(), 0);
      std::swap(starts[axis], starts[below(starts.size())]);
      return b->transpose(x, starts);
    case 4:
      if (axis > 0)
        shape[axis - 1] *= size;
      if (axis > 0)
        shape.erase(shape.begin() + axis);
      else if (size % 2 == 0)
        shape.insert(shape.erase(shape.begin()), {2, size / 2});
      return b->reshape(x, shape);
    case 5:
      starts[axis] = below(size), steps[axis] = 1 + below(2);
      shape[axis] = (size - starts[axis] - 1) / steps[axis] + 1;
      return b->slice(x, starts, shape, steps);
    case 6:
      starts[axis] = below(3), steps[axis] = 1 + below(2);
      shape[axis] = starts[axis] + (size - 1) * steps[axis] + 1 + below(3);
      return b->pad(x, starts, shape, steps);
    case 7:
      return b->concat({b->broadcast(partner(x), shape), x}, axis);
    case 8:
      return b->gather(x, indices(1 + below(20)), axis);
    case 9: {
      Value updates = b->broadcast(partner(x), shape);
      return wrapped(b->scatter(ScatterKind::Add, x, indices(size), updates, axis));
    }
    case 10:
      return wrapped(below(2) ? b->add(x, b->iota(shape, elementTypeOf(x), axis))
                              : b->create<CumsumOp>(x, axis, below(2) == 0));
    default:
      if (rankOf(x) < 2)
        return x;
      bool transposeLhs = below(2);
      auto product = [&] {
        return b->matmul(x, b->broadcast(partner(x), shape), transposeLhs, !transposeLhs);
      };
      Value sum = product();
      for (int64_t more = below(3); more > 0; --more)
        sum = b->add(sum, product());
      return wrapped(sum);
    }
  }

  Value indices(int64_t count) {
    Value positions = b->iota({count}, b->ops.getI32Type(), 0);
    return b->sub(b->binary(BinaryKind::Rem, b->mul(positions, 7), 13), 3);
  }

  Suite &suite;
  std::mt19937 random;
  Builder *b = nullptr;
  llvm::SmallVector<Value> pool;
};

} // namespace

void addRandomGraphs(Suite &suite, int firstSeed, int count) {
  for (int seed = firstSeed; seed < firstSeed + count; ++seed)
    GraphMaker(suite, seed).addCase(fmt::format("seed_{}", seed));
}

} // namespace neb::conformance
