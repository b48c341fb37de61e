neb_library(NebHost SOURCES EventLoop.cpp RunCloud.cpp RunOptions.cpp LINK NebEngine NebNet)
