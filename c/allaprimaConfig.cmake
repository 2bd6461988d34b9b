# The driver is found where the package is used, since the machine that built it may have had none.
find_library(ALLAPRIMA_LIBCUDA NAMES cuda libcuda.so.1 DOC "The CUDA driver, or its stub")
if(NOT ALLAPRIMA_LIBCUDA)
  set(allaprima_FOUND FALSE)
  set(allaprima_NOT_FOUND_MESSAGE "libcuda was not found. Set ALLAPRIMA_LIBCUDA to the driver or to its stub.")
  return()
endif()
include("${CMAKE_CURRENT_LIST_DIR}/allaprimaTargets.cmake")
set_property(TARGET allaprima::allaprima APPEND PROPERTY INTERFACE_LINK_LIBRARIES "${ALLAPRIMA_LIBCUDA}")
