# In the order of their dependencies. device/ is one header, which backends/ implements.
foreach(folder format log data fetch checkpoint engine net cluster host probe selftest)
  add_subdirectory(${folder})
endforeach()
