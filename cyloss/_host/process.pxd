# Reads what OpenMP does not know about this process: its container's CPU quota, and whether it is
# a forked child. Only Linux tells either.
from libc.limits cimport INT_MAX
from libc.stdio cimport FILE, fclose, fgets, fopen, fscanf, snprintf, sscanf
from libc.string cimport strchr, strcspn, strrchr, strstr

from cyloss._core.platform cimport IS_LINUX


cdef enum:
    LONGEST_PATH = 4096
    FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags for a process


cdef inline void read_numbers(
    const char* root, const char* controller, const char* group, const char* name,
    long long* numbers,
) noexcept nogil:
    """Reads up to two numbers from a control group's file. A word such as "max" reads as 0."""
    cdef char[LONGEST_PATH] path
    snprintf(path, sizeof(path), "%s%s%s/%s", root, controller, group, name)
    cdef FILE* file = fopen(path, "re")
    if file != NULL:
        if fscanf(file, "%lld %lld", &numbers[0], &numbers[1]) < 1:
            numbers[0] = 0
        fclose(file)


cdef inline int quota_of(const char* root, const char* group) noexcept nogil:
    """Returns one control group's own quota in whole processors, or INT_MAX."""
    cdef long long[3] times = [0, 0, 0]  # the quota and its period, and room for `read_numbers`
    read_numbers(root, "", group, "cpu.max", times)
    if times[1] == 0:  # version 1 of control groups
        read_numbers(root, "/cpu", group, "cpu.cfs_quota_us", times)
        read_numbers(root, "/cpu", group, "cpu.cfs_period_us", &times[1])
    if times[0] <= 0 or times[1] <= 0:
        return INT_MAX
    return min((times[0] - 1) // times[1] + 1, <long long>INT_MAX)


cdef inline char* cpu_group_in(char* line) noexcept nogil:
    """Returns the group of a line `number:controllers:group`, or NULL if it is not the CPU's."""
    cdef char* controllers = strchr(line, c":")
    cdef char* end = NULL if controllers == NULL else strchr(controllers + 1, c":")
    if end == NULL:
        return NULL
    line[strcspn(line, "\n")] = 0
    controllers[0] = end[0] = c","
    cdef char* cpu = strstr(controllers, ",cpu,")
    # Version 2 of control groups names no controllers.
    return end + 1 if end == controllers + 1 or cpu != NULL and cpu < end else NULL


cdef inline int cpu_quota(const char* root, const char* membership) noexcept nogil:
    """Returns the tightest quota on this process, rounded up to whole processors, or INT_MAX.

    `root` is the folder of the control groups, and the file `membership` lists this process's.
    """
    if not IS_LINUX:
        return INT_MAX
    cdef char[LONGEST_PATH] line
    cdef char* group
    cdef int quota = quota_of(root, "")
    cdef FILE* file = fopen(membership, "re")
    if file == NULL:
        return quota
    while fgets(line, sizeof(line), file) != NULL:
        group = cpu_group_in(line)
        while group != NULL and group[0] == c"/":  # the group, and then each of its parents
            quota = min(quota, quota_of(root, group))
            strrchr(group, c"/")[0] = 0
    fclose(file)
    return quota


cdef inline int own_cpu_quota() noexcept nogil:
    return cpu_quota("/sys/fs/cgroup", "/proc/self/cgroup")


cdef inline bint is_forked_child() noexcept nogil:
    """Whether this process was forked, and has not started another program since."""
    cdef char[256] line
    cdef unsigned flags = 0
    cdef FILE* file = fopen("/proc/self/stat", "re") if IS_LINUX else NULL
    if file == NULL:
        return False
    # The flags are the seventh field after the program's name, which is in parentheses.
    if fgets(line, sizeof(line), file) != NULL and strrchr(line, c")") != NULL:
        sscanf(strrchr(line, c")"), ") %*s %*s %*s %*s %*s %*s %u", &flags)
    fclose(file)
    return flags & FORKED_WITHOUT_EXEC != 0
