"""Where the shared tests run. A new device is one class with `name`, `selected` and `call`."""

from contextlib import contextmanager

import cyloss
from cyloss import _cpu, _kernels


class InstructionSet:
    """The CPU, held to one instruction set."""

    def __init__(self, name):
        self.name = name

    @contextmanager
    def selected(self):
        _cpu._use_instruction_set(self.name)
        try:
            yield self
        finally:
            _cpu._use_instruction_set(INSTRUCTION_SETS[-1])

    def call(self, function, *arguments, **options):
        """Take host arguments and return host results.

        A device with its own memory moves the arrays there, keeping their strides and overlaps,
        and brings back the results and whatever was written, so that `out` is returned as given.
        """
        return function(*arguments, **options)


INSTRUCTION_SETS = [
    name for name in ("baseline", "avx2", "avx512") if name in _cpu._instruction_sets()
]
CPU_DEVICES = [InstructionSet(name) for name in INSTRUCTION_SETS]
HAS_GPU = cyloss.cuda.is_available()


def add_kernels(name, folder):
    """Make one more device of the modules `<name>_f32` and `<name>_f64` in a folder."""
    _kernels.__path__.append(str(folder))
    CPU_DEVICES.append(InstructionSet(name))
