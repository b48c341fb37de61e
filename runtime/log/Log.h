// What a cloud tells its user while it runs. Any thread may log.
#pragma once

#include <fmt/core.h>

#include <string_view>

namespace neb {

/// Sends later lines to standard error, with the time. Until then, none show.
void startLogging();

/// Puts the cloud's name on later lines. Call it before other threads start.
void setLogName(const std::string &cloud);

/// The last word of a process that fails. It always shows, and bare, as in Nebula's other commands.
void logError(std::string text);

void logLine(std::string_view prefix, std::string text);

template <typename... Args>
void logInfo(fmt::format_string<Args...> format, Args &&...args) {
  logLine("", fmt::format(format, std::forward<Args>(args)...));
}

/// As `logInfo`, and `nebula` shows it to a user who is watching the run.
template <typename... Args>
void logNote(fmt::format_string<Args...> format, Args &&...args) {
  logLine("note: ", fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void logWarning(fmt::format_string<Args...> format, Args &&...args) {
  logLine("warning: ", fmt::format(format, std::forward<Args>(args)...));
}

} // namespace neb
