/* Surviving the SIGBUS that a mapped file raises once it has been truncated. Any other SIGBUS goes to the handler that
 * was there before. */
#pragma once

#include <stdbool.h>

/* For code that runs inside another program: the handler is installed only from a first visit's beginning to the last
 * one's end. Each time a file is mapped outside any visit, it is installed for good. */
void faults_begin_visit(void);
void faults_end_visit(void);
/* Installs the handler, unless it is there. False if it cannot. */
bool faults_catch(void);
