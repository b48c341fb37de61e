#include "ir/Locations.h"

#include <fmt/format.h>

using namespace mlir;

namespace neb {

Location locationOf(MLIRContext *context, StringRef place) {
  auto [file, lineText] = place.rsplit(':');
  unsigned line = 0;
  if (place.starts_with("--set ") || lineText.getAsInteger(10, line))
    return FileLineColLoc::get(context, place, 0, 0);
  return FileLineColLoc::get(context, file, line, 0);
}

std::string describePlace(Location location) {
  if (auto node = location->findInstanceOf<NameLoc>())
    return fmt::format("node \"{}\": ", node.getName().str());
  auto file = location->findInstanceOf<FileLineColLoc>();
  if (!file)
    return "";
  std::string name = file.getFilename().str();
  return file.getLine() == 0 ? name + ": " : fmt::format("{}:{}: ", name, file.getLine());
}

} // namespace neb
