# Checks the compiled kernel: cmake -DOBJECT=CopyKernel.o -DARCHITECTURES=80,90 -P CheckKernel.cmake

file(STRINGS ${OBJECT} text REGEX "-arch sm_|(ld|st)\\.(global|local)|\\.ftz|\\.approx")

string(REPLACE "," ";" ARCHITECTURES ${ARCHITECTURES})
foreach(architecture IN LISTS ARCHITECTURES)
  if(NOT text MATCHES "-arch sm_${architecture} ")
    message(FATAL_ERROR "${OBJECT} has no machine code for sm_${architecture}")
  endif()
endforeach()

foreach(access "ld.global.nc.v4" "st.global.wb.v4")
  if(NOT text MATCHES "${access}\\.[bu]32")
    message(FATAL_ERROR "the PTX has no 128-bit ${access}")
  endif()
endforeach()

# The last two would make results differ from the CPU's.
foreach(unwanted "\\.local" "\\.ftz" "\\.approx")
  if(text MATCHES "${unwanted}")
    message(FATAL_ERROR "the PTX has an instruction with ${CMAKE_MATCH_0}")
  endif()
endforeach()
