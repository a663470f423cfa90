add_library(clearhead_planner OBJECT families.cpp host.cpp likely_mistakes.cpp planner.cpp policy.cpp rules.cpp
                                     settings.cpp tangent_families.cpp)
target_link_libraries(clearhead_planner PUBLIC clearhead_internal)

get_property(built_parts GLOBAL PROPERTY CLEARHEAD_PARTS)
set_source_files_properties(host.cpp tangent_families.cpp PROPERTIES COMPILE_DEFINITIONS "${built_parts}")
