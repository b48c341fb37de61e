neb_library(NebCheckpoint
  SOURCES CarryOver.cpp CheckpointStore.cpp CodecLog.cpp EventFile.cpp RunFile.cpp RunFolder.cpp
          RunLock.cpp SavedRun.cpp SiteLog.cpp Stash.cpp StepLog.cpp Variables.cpp
  LINK NebFormat NebLog)
