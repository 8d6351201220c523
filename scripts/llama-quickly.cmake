# Makes llama.cpp quick to compile, and slow to run, which is enough for the tests' tiny models.
# scripts/install.sh has CMake read this as it enters llama.cpp's project.
foreach(option LLAMA_BUILD_COMMON LLAMA_ALL_WARNINGS GGML_LLAMAFILE GGML_CPU_REPACK)
  set(${option} OFF)
endforeach()
set(CMAKE_C_FLAGS_RELEASE -O1)
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -fvisibility-inlines-hidden")
set(CMAKE_SHARED_LINKER_FLAGS_RELEASE -s) # the wheel holds six copies of each library

# Most of the time would go on the same headers and templates again, so libllama is compiled as one file.
function(compile_together)
  file(GLOB_RECURSE together "${PROJECT_SOURCE_DIR}/src/*.cpp")
  set(apart ${together})
  list(FILTER apart INCLUDE REGEX "/(llama-kv-cache-dsv4|glm5-next|modern-bert).cpp$") # these repeat private names
  set_source_files_properties(${together} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF)
  set_source_files_properties(${apart} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
endfunction()
cmake_language(DEFER CALL compile_together)
