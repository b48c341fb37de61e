#include "backends/fusion/Constants.h"

namespace neb::fusion {

Place ConstantPool::add(mlir::DenseElementsAttr elements) {
  assert(!elements.isSplat() && "a splat takes no memory");
  auto [entry, isNew] = offsets.try_emplace(elements);
  if (isNew) {
    storage.resize(llvm::alignTo(storage.size(), kBufferAlignment));
    entry->second = static_cast<int64_t>(storage.size());
    // MLIR packs booleans into bits.
    if (elements.getElementType().isInteger(1))
      llvm::append_range(storage, elements.getValues<bool>());
    else
      llvm::append_range(storage, elements.getRawData());
  }
  return {Space::Constant, 0, entry->second};
}

} // namespace neb::fusion
