add_library(clearhead_core OBJECT lengths.cpp paging.cpp results.cpp switch.cpp text.cpp validate.cpp views.cpp)
target_link_libraries(clearhead_core PUBLIC clearhead_internal)
