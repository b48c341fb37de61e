neb_library(NebCheckpoint
  SOURCES CheckpointStore.cpp RunFolder.cpp StepLog.cpp Variables.cpp
  LINK NebFormat)
