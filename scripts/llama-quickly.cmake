# Makes llama.cpp quick to compile, and slow to run, which is enough for the tests' tiny models.
# scripts/install.sh has CMake read this as it enters llama.cpp's project.
foreach(option LLAMA_BUILD_COMMON LLAMA_ALL_WARNINGS GGML_LLAMAFILE GGML_CPU_REPACK)
  set(${option} OFF)
endforeach()
set(CMAKE_C_FLAGS_RELEASE -O1)
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -fvisibility-inlines-hidden")
set(CMAKE_SHARED_LINKER_FLAGS_RELEASE -s) # the wheel holds six copies of each library

# Most of the time would go on the same headers and templates again, so libllama is compiled as two files.
# Three sources have private names that others have too: llama-kv-cache-dsv4, glm5-next and modern-bert.
function(compile_together)
  file(GLOB_RECURSE all "${PROJECT_SOURCE_DIR}/src/*.cpp")
  set(models ${all})
  list(FILTER models INCLUDE REGEX "/src/(models/[^/]+|llama-(context|graph|model)).cpp$")
  list(FILTER models EXCLUDE REGEX "/(glm5-next|modern-bert).cpp$")
  set_source_files_properties(${all} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP rest)
  set_source_files_properties(${models} TARGET_DIRECTORY llama PROPERTIES UNITY_GROUP models)
  set_target_properties(llama PROPERTIES UNITY_BUILD_MODE GROUP)
endfunction()
cmake_language(DEFER CALL compile_together)
