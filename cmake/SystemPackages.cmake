# Names every missing package at once, before the first of them fails in its own words.

function(neb_check_system_packages)
  file(STRINGS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/system-packages.txt lines REGEX "^[^# ]+ +[^ ]")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "^([^ ]+) +(.+)" line "${line}")
    set(package ${CMAKE_MATCH_1})
    unset(found)
    find_file(found ${CMAKE_MATCH_2} PATHS ${CMAKE_PREFIX_PATH} ${CMAKE_SYSTEM_PREFIX_PATH}
              NO_DEFAULT_PATH NO_CACHE)
    if(NOT found)
      string(APPEND missing " ${package}")
    endif()
  endforeach()
  if(missing AND EXISTS /etc/debian_version)
    message(FATAL_ERROR "Building Nebula needs system packages that are missing. Install them with\n"
                        "  sudo apt-get install --no-install-recommends${missing}\n"
                        "Debian 12 has LLVM 22 in bookworm-security, so apt's sources must list "
                        "that. If you have the packages elsewhere, set NEBULA_CHECK_PACKAGES to OFF.")
  elseif(missing)
    # Other systems keep these files in other places, so the build may yet find them.
    message(WARNING "If the build fails, install this system's equivalents of Debian's${missing}")
  endif()
endfunction()

option(NEBULA_CHECK_PACKAGES "Look for the system's packages before anything else" ON)
if(NEBULA_CHECK_PACKAGES)
  neb_check_system_packages()
endif()
