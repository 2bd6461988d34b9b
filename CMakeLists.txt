# Compiles the Triton kernels ahead of time into a C library. It needs no GPU and no CUDA toolkit.
cmake_minimum_required(VERSION 3.20)
file(STRINGS pyproject.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(allaprima VERSION ${version} LANGUAGES C)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_CUDA_ARCHITECTURES "80;90" CACHE STRING "Compute capabilities to compile for")
set(ALLAPRIMA_DTYPES "float32;float16;bfloat16" CACHE STRING "Element types to compile for")

if(NOT DEFINED Python3_EXECUTABLE AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python3_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
endif()
find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c "import importlib.util as u; print(*u.find_spec('triton').submodule_search_locations)"
  OUTPUT_VARIABLE triton OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
)
if(NOT triton)
  message(FATAL_ERROR "${Python3_EXECUTABLE} has no Triton. Run `make test` to make .venv, or set Python3_EXECUTABLE.")
endif()
set(cuda_headers "${triton}/backends/nvidia/include")

set(generated "${PROJECT_BINARY_DIR}/compiled.h")
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS kernels/*.py)
add_custom_command(
  OUTPUT "${generated}"
  COMMAND "${CMAKE_COMMAND}" -E env --unset=TRITON_INTERPRET "${Python3_EXECUTABLE}" -m c.generate
          --out "${generated}" --architectures ${CMAKE_CUDA_ARCHITECTURES} --dtypes ${ALLAPRIMA_DTYPES}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  DEPENDS c/generate.py ${kernel_sources}
  COMMENT "Compiling Triton kernels"
  VERBATIM
)

add_library(allaprima c/allaprima.c "${generated}")
add_library(allaprima::allaprima ALIAS allaprima)
set_target_properties(allaprima PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON PUBLIC_HEADER c/allaprima.h)
target_include_directories(allaprima
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/c>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE "${PROJECT_BINARY_DIR}" "${cuda_headers}"
)
target_link_libraries(allaprima PRIVATE m)

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/allaprima")
write_basic_package_version_file(allaprimaConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS allaprima EXPORT allaprimaTargets)
install(EXPORT allaprimaTargets NAMESPACE allaprima:: DESTINATION "${package}")
install(FILES c/allaprimaConfig.cmake "${PROJECT_BINARY_DIR}/allaprimaConfigVersion.cmake" DESTINATION "${package}")

enable_testing()
find_library(ALLAPRIMA_LIBCUDA NAMES cuda libcuda.so.1 DOC "The CUDA driver, or its stub")
if(ALLAPRIMA_LIBCUDA)
  target_link_libraries(allaprima PUBLIC "$<BUILD_INTERFACE:${ALLAPRIMA_LIBCUDA}>")
  add_executable(example c/example.c)
  target_include_directories(example PRIVATE "${cuda_headers}")
  target_link_libraries(example PRIVATE allaprima m)
  add_test(NAME example COMMAND example)
  set_tests_properties(example PROPERTIES SKIP_RETURN_CODE 77)
else()
  message(STATUS "No libcuda: building the library and skipping the example")
  add_test(NAME example COMMAND "${CMAKE_COMMAND}" -E echo "no libcuda")
  set_tests_properties(example PROPERTIES SKIP_REGULAR_EXPRESSION "no libcuda")
endif()
