# Spin models of the protocols. Each must hold, and each of its mutations must be caught.
find_program(SPIN spin)
if(NOT SPIN)
  message(STATUS "No spin: the protocols' models are not checked")
  return()
endif()
# They use none of the library's code.
if(TILEWIRE_SANITIZE)
  return()
endif()

# check_model(MODEL CLAIM VERDICT MACRO...): one test for each macro.
function(check_model model claim verdict)
  foreach(macro ${ARGN})
    set(name Model.${model}.${claim}.${macro})
    add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh
             ${CMAKE_CURRENT_SOURCE_DIR}/${model}.pml "${verdict}" ${macro})
    set_tests_properties(${name} PROPERTIES LABELS cpu ENVIRONMENT CC=${CMAKE_C_COMPILER})
  endforeach()
endfunction()

check_model(ring holds "errors: 0" AS_WRITTEN)
check_model(ring deadlocks "pan:1: invalid end state" NO_EMPTY_SLOT NO_PAYLOAD_WRITE_BACK)
check_model(ring fails "pan:1: assertion violated"
  EARLY_DOORBELL NO_CREDIT_WAIT NO_ENTRY_WRITE_BACK ONE_PAYLOAD)

check_model(credit holds "errors: 0" TWO_RANKS_OF_TWO_CORES THREE_RANKS)
check_model(credit fails "pan:1: assertion violated"
  FLAG_BEFORE_BODY NO_ANNOUNCE_WAIT NO_ARRIVAL_WAIT NO_CHUNK_WAIT NO_DRAIN ONE_INBOX_BUFFER
  ONE_NOTICE_SLOT)
