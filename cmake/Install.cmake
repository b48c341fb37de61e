# What `cmake --install` and `pip install` put in place. The component `worker` is all that a cloud
# needs. pyproject.toml adds the Python package.

# Debian keeps MLIR's library outside the loader's path.
set_target_properties(neb-compile neb-opt neb-translate PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS neb-compile neb-opt neb-translate COMPONENT compiler)

install(TARGETS neb-run COMPONENT worker)
# neb-run looks for these beside its own folder.
install(DIRECTORY ${PROJECT_BINARY_DIR}/share/nebula DESTINATION share COMPONENT worker
        PATTERN *.stamp EXCLUDE)
