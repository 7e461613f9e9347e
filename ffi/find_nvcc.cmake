# Sets CMAKE_CUDA_COMPILER to the system's nvcc, or else to one that pip installed, unless JMO_CUDA is OFF.
if(JMO_CUDA STREQUAL "OFF")
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

if(DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "")
endif()
ask_python(pip_bins "import sys; print(';'.join(p + '/nvidia/cu13/bin' for p in sys.path if p))")
find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin ${pip_bins})

if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  string(APPEND CMAKE_CUDA_FLAGS " -L${CMAKE_MATCH_1}/lib")  # pip's nvcc looks in lib64.
elseif(NOT CMAKE_CUDA_COMPILER)
  if(JMO_CUDA STREQUAL "ON")
    message(FATAL_ERROR "JMO_CUDA is ON but nvcc was not found: put it on PATH or set CUDACXX")
  endif()
  message(WARNING "nvcc was not found, so this build runs on the CPU only")
endif()
