# Free of Protobuf, for the job reader.
neb_library(NebSettings SOURCES Keys.cpp Settings.cpp LINK NebSupport)

foreach(schema Bundle Event Wire)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${schema}.pb)
  add_custom_command(OUTPUT ${stem}.cc ${stem}.h DEPENDS ${schema}.proto
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${PROJECT_BINARY_DIR}
            ${CMAKE_CURRENT_SOURCE_DIR}/${schema}.proto)
  list(APPEND generated ${stem}.cc ${stem}.h)
endforeach()

neb_library(NebFormat SOURCES BundleChecks.cpp BundleFile.cpp Fetched.cpp LayoutChecks.cpp ${generated}
  LINK NebSettings protobuf::libprotobuf)
