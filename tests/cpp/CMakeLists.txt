# One binary that sees the library's internals. cpu_* tests need that backend.

find_package(GTest)
if(NOT GTest_FOUND)
  message(WARNING "GoogleTest was not found, so the C++ tests are not built. Debian calls it libgtest-dev.")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
if(NOT CLEARHEAD_WITH_CPU)
  list(FILTER sources EXCLUDE REGEX "/cpu_[^/]*$")
endif()

add_executable(clearhead_tests ${sources})
target_link_libraries(clearhead_tests PRIVATE clearhead_parts GTest::gtest_main)
if(TARGET GTest::gmock)
  target_link_libraries(clearhead_tests PRIVATE GTest::gmock)
endif()
set_target_properties(clearhead_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_test(NAME clearhead_tests COMMAND clearhead_tests)
