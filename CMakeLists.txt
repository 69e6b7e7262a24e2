cmake_minimum_required(VERSION 3.18...3.30)
project(moe_layer LANGUAGES NONE)

option(MOE_LAYER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# Without a usable compiler the package installs anyway, and runs on the reference back end.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_FOUND OR MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The CPU kernels need GCC or Clang and Python's headers; leaving them out.")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

set(csrc moe_layer/kernels/cpu/csrc)
nanobind_add_module(_native NOMINSIZE ${csrc}/module.cpp ${csrc}/instruction_sets.cpp
  ${csrc}/threads.cpp ${csrc}/isa/portable.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
# No contraction: quantisation must round exactly as the reference back end does.
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-strict-aliasing)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Oldest instruction set first: of a standard-library function that several files compile, the
  # linker keeps the first copy.
  set(avx512 ${csrc}/isa/avx512.cpp ${csrc}/isa/avx512_vnni.cpp ${csrc}/isa/avx512_bf16.cpp)
  target_sources(_native PRIVATE ${csrc}/isa/avx2.cpp ${avx512})
  target_compile_definitions(_native PRIVATE MOE_X86)
  set_source_files_properties(${csrc}/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  # GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
  set_source_files_properties(${avx512} PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
endif()

if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found; the CPU kernels will use one thread.")
endif()

if(MOE_LAYER_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitize} -O1 -g1)
  target_link_options(_native PRIVATE ${sanitize})
endif()

install(TARGETS _native LIBRARY DESTINATION moe_layer/kernels/cpu)
