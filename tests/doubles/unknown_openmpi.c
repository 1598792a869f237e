/* Preloaded behind the Open MPI shim, it makes the host pass for the release in TEST_OPENMPI_RELEASE. */
#include <stdio.h>
#include <stdlib.h>

int PMPI_Get_library_version(char *text, int *len) {
    return *len = sprintf(text, "Open MPI v%s, a double", getenv("TEST_OPENMPI_RELEASE")), 0;
}
