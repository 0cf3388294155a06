tilewire_add_tests(stream_test LABEL stream model.cpp on_sim_test.cpp streaming_test.cpp)
set_source_files_properties(model.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off")

if(CUDAToolkit_FOUND)
  tilewire_nvcc(device_check.ptx device_check.cu ARCHITECTURES 90 FLAGS -ptx -rdc=true -G)
  add_custom_target(stream_device_check ALL DEPENDS device_check.ptx)
endif()
