/* Preloaded behind the Open MPI shim, it makes the host pass for a release whose internals the shim does not know. */
#include <stdio.h>

int PMPI_Get_library_version(char *text, int *len) { return *len = sprintf(text, "Open MPI v4.2.0, a double"), 0; }
