neb_library(NebCheckpoint
  SOURCES CarryOver.cpp CheckpointStore.cpp EventFile.cpp RunFolder.cpp Shelf.cpp StepLog.cpp
          Variables.cpp
  LINK NebFormat NebLog)
