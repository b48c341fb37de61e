find_package(CURL REQUIRED)
neb_library(NebFetch SOURCES FetchWeights.cpp Hub.cpp LINK NebFormat NebLog)
target_link_libraries(NebFetch PRIVATE CURL::libcurl)
