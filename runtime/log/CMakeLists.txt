neb_library(NebLog SOURCES Log.cpp Trace.cpp LINK NebSupport)
target_link_libraries(NebLog PRIVATE spdlog::spdlog)
