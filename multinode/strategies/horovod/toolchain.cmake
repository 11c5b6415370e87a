# Lets Horovod's unedited source build against today's torch. build.sh hands this file to CMake.
if(PROJECT_NAME STREQUAL "horovod")
  # Horovod asks for C++14 and torch's headers need C++20. Gloo has to match, or linking fails.
  cmake_language(DEFER CALL set_target_properties pytorch gloo PROPERTIES CXX_STANDARD 20)
  # Without debugging symbols, the build is quicker and the wheel is 1 MB.
  set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG" CACHE STRING "")
endif()
