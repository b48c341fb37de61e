// The generated code, which is slow to compile and so stands apart from what is edited.

#include "ir/Ops.h"

#include <mlir/IR/DialectImplementation.h>
#include <mlir/IR/TypeUtilities.h>

#include "ir/Dialect.cpp.inc"
#include "ir/Enums.cpp.inc"

#define GET_OP_CLASSES
#include "ir/Ops.cpp.inc"

void neb::NebDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "ir/Ops.cpp.inc"
      >();
}
