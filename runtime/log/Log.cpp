#include "runtime/log/Log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>

namespace neb {
namespace {

std::shared_ptr<spdlog::logger> logger;

/// Some text comes from other clouds, which must not be able to drive the terminal.
std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < ' '; }, ' ');
  return text;
}

} // namespace

void startLogging() {
  logger = std::make_shared<spdlog::logger>("neb-run",
                                            std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%Y-%m-%d %T %n: %v");
}

void setLogName(const std::string &cloud) {
  if (logger)
    logger = logger->clone(cloud);
}

void logError(std::string text) {
  std::fputs(("error: " + printable(std::move(text)) + "\n").c_str(), stderr);
}

void logLine(std::string_view prefix, std::string text) {
  if (logger)
    logger->info(std::string(prefix) + printable(std::move(text)));
}

} // namespace neb
