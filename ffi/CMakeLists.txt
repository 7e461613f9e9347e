cmake_minimum_required(VERSION 3.24)
project(jax_moe_offload LANGUAGES CXX)

set(JMO_CUDA AUTO CACHE STRING "Compile the CUDA code: ON, OFF, or AUTO for whenever nvcc is found")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}"
                  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(jaxlib_dir "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])")
find_package(nanobind CONFIG REQUIRED)
include(find_nvcc.cmake)

file(GLOB sources CONFIGURE_DEPENDS
     base/*.cc formats/*.cc protocol/*.cc workers/*.cc store/*.cc pool/*.cc cpu/*.cc handlers/cpu.cc python/*.cc testing/*.cc)
if(CMAKE_CUDA_COMPILER)
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Other GPUs compile the PTX of 90 when they first load it, which a driver older than nvcc cannot do.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known_gpus)
    if(known_gpus MATCHES "sm_120")
      list(APPEND CMAKE_CUDA_ARCHITECTURES 120-real)
    endif()
  endif()
  enable_language(CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cc cuda/*.cu handlers/cuda*.cc)
  list(FILTER cuda_sources EXCLUDE REGEX "absent\\.cc$")
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90(-real)?(;|$)")
    # Hopper's own products. Its driver prefers this code to that of sm_90.
    set_source_files_properties(cuda/wide_attention.cu cuda/chunk_linear.cu
                                PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
  endif()
else()
  set(cuda_sources cuda/absent.cc handlers/cuda_absent.cc)
endif()

nanobind_add_module(_native NB_STATIC NOMINSIZE ${sources} ${cuda_sources})
target_include_directories(_native PRIVATE .)
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_dir}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Equal bits everywhere need every fused multiply-add to be one that the source spells out.
target_compile_options(_native PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-Wall;-Wno-maybe-uninitialized>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;-fmad=false>")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512bw -mfma -mf16c -Wno-uninitialized)
  set_source_files_properties(cpu/tier_avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(cpu/tier_avx512.cc PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(cpu/tier_vnni.cc PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set_source_files_properties(cpu/tier_dotprod.cc PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()
install(TARGETS _native LIBRARY DESTINATION jax_moe_offload/native)

# A program that launches every kernel without XLA, for compute-sanitizer. It links the module's own objects.
if(CMAKE_CUDA_COMPILER AND "$ENV{JMO_KERNEL_TESTS}" STREQUAL "ON")
  # The sanitizer's reports then name source lines. That makes the CUDA code four times as large, and no slower.
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
  file(GLOB test_sources CONFIGURE_DEPENDS kernel_tests/*.cc kernel_tests/*.cu)
  add_executable(kernel_tests ${test_sources} tests/harness.cc)
  find_package(Threads REQUIRED)
  add_dependencies(kernel_tests _native)
  target_sources(kernel_tests PRIVATE "$<FILTER:$<TARGET_OBJECTS:_native>,EXCLUDE,/(python|handlers)/[^/]*$>")
  target_include_directories(kernel_tests PRIVATE .)
  target_include_directories(kernel_tests SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(kernel_tests PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0>" "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>")
  target_link_libraries(kernel_tests PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(kernel_tests PRIVATE LINKER:--wrap=__cudaRegisterFunction,--wrap=cudaLaunchKernelExC)
  set_target_properties(kernel_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/../build")
endif()
