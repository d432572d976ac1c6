# Lets Python set and read the number of threads. _cpu.pyx includes this file after threads.pxi.
from libc.limits cimport INT_MAX

from cyloss._host.process cimport cpu_quota
from cyloss._plan.scalars cimport as_integer


def set_num_threads(n):
    """Set how many threads cyloss may use.

    The setting holds for the whole process, and changes no other library's count. Results do not
    depend on it. A forked child starts again from its own default, which is 1.

    Parameters
    ----------
    n
        A number of threads from 1 to 1024, or None to restore the default, which
        `get_num_threads` describes.

    Examples
    --------
    >>> cyloss.set_num_threads(1)
    >>> cyloss.get_num_threads()
    1
    >>> cyloss.set_num_threads(None)
    """
    global requested_threads, thread_ceiling
    if isinstance(n, bool):
        raise TypeError(f"n is {n!r}; expected an integer or None")
    n = None if n is None else as_integer("n", n, "an integer or None")
    if n is not None and not 1 <= n <= MAX_THREADS:
        raise ValueError(f"n is {n}; expected a number of threads from 1 to {MAX_THREADS}, or None")
    requested_threads, thread_ceiling = n or 0, MAX_THREADS


def get_num_threads():
    """Return how many threads a large call from this thread would use.

    Returns
    -------
    The number given to `set_num_threads`, or else the default. The default is OpenMP's count,
    which the CPU affinity and a container's CPU quota limit unless `OMP_NUM_THREADS` is set.
    Small calls use fewer threads, and so does the default while the machine is busy.

    Examples
    --------
    >>> cyloss.get_num_threads() >= 1
    True
    """
    return available_threads(0)


def _cpu_quota(bytes root, bytes membership):
    """Lets the tests read a quota from files of their own."""
    cdef int quota = cpu_quota(root, membership)
    return None if quota == INT_MAX else quota
