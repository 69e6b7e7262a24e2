cmake_minimum_required(VERSION 3.18...3.30)
project(moe_layer LANGUAGES NONE)

option(MOE_LAYER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(MOE_LAYER_CHECK "Build the program in tests/native instead of the Python module" OFF)

set(csrc moe_layer/kernels/cpu/csrc)
if(MOE_LAYER_CHECK)
  enable_language(CXX)
  set(target check_kernels)
  add_executable(${target} tests/native/check_kernels.cpp)
  target_include_directories(${target} PRIVATE ${csrc})
else()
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
  set(target _native)
  nanobind_add_module(${target} NOMINSIZE ${csrc}/module.cpp)
  install(TARGETS ${target} LIBRARY DESTINATION moe_layer/kernels/cpu)
endif()

target_sources(${target} PRIVATE
  ${csrc}/instruction_sets.cpp ${csrc}/threads.cpp ${csrc}/isa/portable.cpp)
target_compile_features(${target} PRIVATE cxx_std_17)
# No contraction: quantisation must round exactly as the reference back end does.
target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-strict-aliasing)

# Call it for the oldest instruction set first: of a standard-library function that several files
# compile, the linker keeps the first copy.
function(add_instruction_set source)
  target_sources(${target} PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

# Adds isa/<name>.cpp and defines MOE_HAS_<NAME>, if the toolchain knows the instruction.
include(CheckCXXSourceCompiles)
function(add_instruction_set_if_known name instruction)
  string(TOUPPER MOE_HAS_${name} known)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm volatile(\"${instruction}\" :::); }" ${known})
  if(${known})
    add_instruction_set(${csrc}/isa/${name}.cpp ${ARGN})
    target_compile_definitions(${target} PRIVATE ${known})
  else()
    message(WARNING "The compiler or assembler is too old for the ${name} kernels; leaving them out.")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(${target} PRIVATE MOE_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(${csrc}/isa/avx2.cpp ${avx2})
  add_instruction_set_if_known(avx_vnni "%{vex%} vpdpbusd %%ymm0, %%ymm1, %%ymm2" ${avx2})
  if(MOE_LAYER_CHECK)
    add_instruction_set(tests/native/avx_vnni_as_evex.cpp ${avx2})
  endif()
  foreach(name avx512 avx512_vnni avx512_bf16)
    # GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
    add_instruction_set(${csrc}/isa/${name}.cpp -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND CMAKE_SYSTEM_NAME MATCHES "Linux|Darwin")
  # GCC would move a tile's loads to the top of its loop, and spill sums to make room for them.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(keep_order -fno-schedule-insns)
  endif()
  add_instruction_set_if_known(neon_dot "sdot v0.4s, v1.16b, v2.16b"
    -march=armv8.2-a+dotprod ${keep_order})
  add_instruction_set_if_known(neon_i8mm "smmla v0.4s, v1.16b, v2.16b"
    -march=armv8.2-a+dotprod+i8mm ${keep_order})
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found; the CPU kernels will use one thread.")
endif()

if(MOE_LAYER_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(${target} PRIVATE ${sanitize} -O1 -g1)
  target_link_options(${target} PRIVATE ${sanitize})
endif()
