configure_file(nebula.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/nebula @ONLY)
