neb_library(NebEventLoop SOURCES EventLoop.cpp LINK NebEngine)
neb_library(NebHost SOURCES KeptRows.cpp RunCloud.cpp RunOptions.cpp LINK NebCluster NebFetch NebNet)
