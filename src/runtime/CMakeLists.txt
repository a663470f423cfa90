add_library(clearhead_runtime OBJECT call.cpp call_tangents.cpp clearhead.cpp failures.cpp first_use.cpp mask.cpp
                                     reports.cpp threads.cpp transfers.cpp trial.cpp trial_mask.cpp trial_problem.cpp)
if(CLEARHEAD_WITH_CUDA)
  target_sources(clearhead_runtime PRIVATE gpu.cpp side_stream.cpp)
else()
  target_sources(clearhead_runtime PRIVATE no_gpu.cpp)
endif()
target_link_libraries(clearhead_runtime PUBLIC clearhead_internal ${CMAKE_DL_LIBS})
