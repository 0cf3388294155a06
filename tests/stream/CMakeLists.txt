tilewire_add_tests(stream_test LABEL stream model.cpp on_sim_test.cpp streaming_test.cpp)
set_source_files_properties(model.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off")
