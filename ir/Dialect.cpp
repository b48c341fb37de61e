// The generated code, which is slow to compile and so stands apart from what is edited.

#include "ir/Ops.h"

#include <llvm/ADT/TypeSwitch.h>
#include <mlir/IR/DialectImplementation.h>
#include <mlir/IR/TypeUtilities.h>

using namespace mlir;

namespace neb {
namespace {

constexpr std::array<StringRef, 4> kPrecisionNames{"fp32", "tf32", "bf16", "int8"};

ParseResult parsePrecision(AsmParser &parser, Precision &precision) {
  StringRef name;
  if (failed(parser.parseOptionalKeyword(&name, kPrecisionNames)))
    return parser.emitError(parser.getCurrentLocation(), "expected fp32, tf32, bf16 or int8");
  precision = static_cast<Precision>(llvm::find(kPrecisionNames, name) - kPrecisionNames.begin());
  return success();
}

void printPrecision(AsmPrinter &printer, Precision precision) {
  printer << kPrecisionNames[static_cast<size_t>(precision)];
}

FailureOr<Codec> parseCodec(AsmParser &parser) {
  SMLoc place = parser.getCurrentLocation();
  std::string text;
  if (parser.parseString(&text))
    return failure();
  Result<Codec> codec = Codec::parse(text);
  if (!codec)
    return parser.emitError(place, codec.error().message);
  return *codec;
}

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the name by which LLVM looks for it.
static llvm::hash_code hash_value(const Codec &codec) { return llvm::hash_value(codec.str()); }

} // namespace neb

#include "ir/Dialect.cpp.inc"
#include "ir/Enums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "ir/Attributes.cpp.inc"

#define GET_OP_CLASSES
#include "ir/Ops.cpp.inc"

void neb::NebDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "ir/Attributes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "ir/Ops.cpp.inc"
      >();
}
