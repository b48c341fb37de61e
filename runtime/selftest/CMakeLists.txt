neb_library(NebSelfTest SOURCES Cases.cpp SelfTest.cpp LINK NebSupport)
target_compile_options(NebSelfTest PRIVATE -O1)
