# Leaves out of llama-cpp-python's build the libraries that eagle3-gguf never loads:
#
#   CMAKE_TOOLCHAIN_FILE="$PWD/llama-only.cmake" pip install -e .
#
# A flag in CMAKE_ARGS would not do, because llama-cpp-python overwrites LLAMA_BUILD_COMMON in CMake's cache.
# An ordinary variable takes precedence over the cache.
set(LLAMA_BUILD_COMMON OFF) # common and cpp-httplib
set(LLAVA_BUILD OFF) # mtmd, for images and audio
