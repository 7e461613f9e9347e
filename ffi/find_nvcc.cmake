# Sets CMAKE_CUDA_COMPILER to the one in CUDACXX, or else to the first nvcc of CUDA 12 or later: the system's, then one
# that pip installed. JMO_CUDA may also come from the environment.
if(DEFINED ENV{JMO_CUDA})
  set(JMO_CUDA "$ENV{JMO_CUDA}")
endif()
if(NOT JMO_CUDA MATCHES "^(ON|OFF|AUTO)$")
  message(FATAL_ERROR "JMO_CUDA is '${JMO_CUDA}': use ON, OFF or AUTO")
elseif(JMO_CUDA STREQUAL "OFF")
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

if(DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "")
endif()
ask_python(pip_bins "import sys; print(';'.join(p + '/nvidia/cu13/bin' for p in sys.path if p))")
string(REPLACE ":" ";" system_bins "$ENV{PATH}:/usr/local/cuda/bin")
foreach(bin IN LISTS system_bins pip_bins)
  if(NOT CMAKE_CUDA_COMPILER AND EXISTS "${bin}/nvcc" AND NOT bin IN_LIST CMAKE_IGNORE_PATH)
    execute_process(COMMAND "${bin}/nvcc" --version OUTPUT_VARIABLE banner)
    if(banner MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)  # Older ones have no C++20.
      set(CMAKE_CUDA_COMPILER "${bin}/nvcc" CACHE FILEPATH "" FORCE)
    endif()
  endif()
endforeach()

if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  string(APPEND CMAKE_CUDA_FLAGS " -L${CMAKE_MATCH_1}/lib")  # pip's nvcc looks in lib64.
elseif(NOT CMAKE_CUDA_COMPILER)
  if(JMO_CUDA STREQUAL "ON")
    message(FATAL_ERROR "JMO_CUDA is ON but no nvcc of CUDA 12 or later was found: put it on PATH or set CUDACXX")
  endif()
  message(WARNING "no nvcc of CUDA 12 or later was found, so this build runs on the CPU only")
endif()
