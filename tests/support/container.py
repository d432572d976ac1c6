"""Shows a process a container's CPU quota, leaving the machine's own control groups alone."""

import subprocess

SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

FILE *fopen64(const char *path, const char *mode) {
    static char quota[] = "50000 100000";
    if (strcmp(path, "/sys/fs/cgroup/cpu.max") == 0) return fmemopen(quota, strlen(quota), "r");
    return ((__typeof__(&fopen64))dlsym(RTLD_NEXT, "fopen64"))(path, mode);
}
"""


def half_a_processor(folder):
    """Return the variables to start the process with."""
    library = str(folder / "container.so")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    return {"LD_PRELOAD": library}
