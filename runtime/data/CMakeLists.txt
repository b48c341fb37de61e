neb_library(NebData SOURCES Dataset.cpp DatasetChecks.cpp RowOrder.cpp LINK NebFormat)
