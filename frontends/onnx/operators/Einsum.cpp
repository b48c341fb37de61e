#include "frontends/onnx/operators/Einsum.h"

#include "frontends/onnx/operators/Common.h"

#include <llvm/ADT/StringExtras.h>

using llvm::StringRef;

namespace neb::onnx_import {
namespace {

/// An ellipsis is spelled out with the last few of these, so that its axes align from the right.
constexpr StringRef kEllipsisLabels = "0123456789";

/// A tensor with a label for each axis.
struct Term {
  Value value;
  std::string labels;

  bool has(char label) const { return llvm::is_contained(labels, label); }
  Shape sizes(StringRef wanted) const {
    return llvm::map_to_vector<4>(
        wanted, [&](char label) { return has(label) ? shapeOf(value)[labels.find(label)] : 1; });
  }
};

std::string filter(StringRef labels, llvm::function_ref<bool(char)> keeps) {
  std::string kept;
  llvm::copy_if(labels, std::back_inserter(kept), keeps);
  return kept;
}

/// The labels of `text`, with `count` of them for its ellipsis.
Result<std::string> spellOut(StringRef text, int64_t count) {
  auto [before, after] = text.split("...");
  if (!llvm::all_of(before, llvm::isAlpha) || !llvm::all_of(after, llvm::isAlpha))
    return badInput("the term \"{}\" may hold only letters and one ellipsis", text.str());
  StringRef middle =
      kEllipsisLabels.take_back(text.contains("...") ? std::max<int64_t>(count, 0) : 0);
  return (before + middle + after).str();
}

/// `term`'s tensor with the axes `order`, which has all its labels. A new axis has size one.
Value arrange(Builder &b, const Term &term, StringRef order) {
  Shape permutation;
  for (char label : order)
    if (term.has(label))
      permutation.push_back(term.labels.find(label));
  return b.reshape(b.transpose(term.value, permutation), term.sizes(order));
}

/// Sums over the axes whose labels are not in `needed`.
Term sumOut(Builder &b, const Term &term, StringRef needed) {
  Shape axes;
  for (auto [axis, label] : llvm::enumerate(term.labels))
    if (!needed.contains(label))
      axes.push_back(axis);
  std::string kept = filter(term.labels, [&](char label) { return needed.contains(label); });
  return {b.reshape(b.sum(term.value, axes), term.sizes(kept)), kept};
}

/// A label that comes twice takes the diagonal of its two axes.
Result<Term> takeDiagonals(Builder &b, Term term) {
  for (int64_t axis = std::ssize(term.labels) - 1; axis > 0; --axis) {
    int64_t first = term.labels.find(term.labels[axis]);
    if (first == axis)
      continue;
    Shape shape(shapeOf(term.value));
    int64_t length = shape[axis];
    if (shape[first] != length)
      return badInput("the axes labelled {} differ in size", term.labels[axis]);
    shape.erase(shape.begin() + axis);
    shape[first] *= length;
    Value merged = b.reshape(moveAxis(b, term.value, axis, first + 1), shape);
    shape[first] = length;
    term.value =
        b.slice(merged, Shape(shape.size(), 0), shape, shapeAlong(shape.size(), first, length + 1));
    term.labels.erase(axis, 1);
  }
  return term;
}

/// Multiplies two terms and sums over the labels that are not `needed` later.
Result<Term> contract(Builder &b, Term lhs, Term rhs, const std::string &needed) {
  lhs = sumOut(b, lhs, needed + rhs.labels);
  rhs = sumOut(b, rhs, needed + lhs.labels);
  auto isNeeded = [&](char label) { return llvm::is_contained(needed, label); };
  std::string batch = filter(lhs.labels, [&](char c) { return rhs.has(c) && isNeeded(c); });
  std::string inner = filter(lhs.labels, [&](char c) { return !isNeeded(c); });
  std::string rows = filter(lhs.labels, [&](char c) { return !rhs.has(c); });
  std::string columns = filter(rhs.labels, [&](char c) { return !lhs.has(c); });
  std::string labels = batch + rows + columns;

  if (inner.empty() || !isFloat(lhs.value) || lhs.sizes(inner) != rhs.sizes(inner)) {
    Values factors = {arrange(b, lhs, labels + inner), arrange(b, rhs, labels + inner)};
    NEB_TRY(commonShape(factors));
    return sumOut(b, {b.mul(factors[0], factors[1]), labels + inner}, labels);
  }
  auto asMatrices = [&](const Term &term, const std::string &first, const std::string &second) {
    Shape shape = term.sizes(batch);
    shape.append({product(term.sizes(first)), product(term.sizes(second))});
    return b.reshape(arrange(b, term, batch + first + second), shape);
  };
  Value left = asMatrices(lhs, rows, inner);
  NEB_ASSIGN(Value result, batchedMatmul(b, left, asMatrices(rhs, inner, columns)));
  Shape shape(shapeOf(result).drop_back(2));
  shape.append(lhs.sizes(rows));
  shape.append(rhs.sizes(columns));
  return Term{b.reshape(result, shape), labels};
}

/// Without an arrow, the output is the ellipsis and then the labels that come once, in order.
Result<std::string> findOutputLabels(StringRef equation, std::string all) {
  std::string ellipsis =
      filter(kEllipsisLabels, [&](char c) { return llvm::is_contained(all, c); });
  if (!equation.contains("->")) {
    llvm::sort(all);
    return ellipsis +
           filter(all, [&](char c) { return llvm::isAlpha(c) && llvm::count(all, c) == 1; });
  }
  NEB_ASSIGN(std::string output, spellOut(equation.split("->").second, ellipsis.size()));
  for (char label : output)
    if (llvm::count(output, label) > 1 || !llvm::is_contained(all, label))
      return badInput("the output label {} comes twice or in no operand", label);
  return output;
}

} // namespace

Result<Value> einsum(Builder &b, std::string equation, const Values &operands) {
  std::erase(equation, ' ');
  llvm::SmallVector<StringRef> texts;
  StringRef(equation).split("->").first.split(texts, ',');
  if (texts.size() != operands.size())
    return badInput("the equation \"{}\" does not have {} operands", equation, operands.size());

  std::vector<Term> terms;
  std::string all;
  for (auto [text, operand] : llvm::zip(texts, operands)) {
    NEB_ASSIGN(std::string labels,
               spellOut(text, rankOf(operand) - llvm::count_if(text, llvm::isAlpha)));
    if (std::ssize(labels) != rankOf(operand))
      return badInput("the term \"{}\" does not fit the shape {}", text.str(),
                      formatShape(shapeOf(operand)));
    all += labels;
    NEB_ASSIGN(terms.emplace_back(), takeDiagonals(b, {operand, labels}));
  }
  NEB_ASSIGN(std::string output, findOutputLabels(equation, all));

  Term result = terms.front();
  for (size_t next = 1; next < terms.size(); ++next) {
    std::string needed = output;
    for (const Term &later : llvm::drop_begin(terms, next + 1))
      needed += later.labels;
    NEB_ASSIGN(result, contract(b, result, terms[next], needed));
  }
  return arrange(b, sumOut(b, result, output), output);
}

} // namespace neb::onnx_import
