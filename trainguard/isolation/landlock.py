"""Linux's Landlock: refuses writes outside some folders, for native code and for every program that is started."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_WRITE_FILE, _REMOVE_OR_MAKE, _MOVE, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000


def version() -> int:
    """0 without Landlock. Version 1 (Linux 5.13) refuses every move between folders, and 2 (5.19) does not."""
    if sys.platform != "linux":
        return 0
    return max(0, int(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def restrict_writes(paths: Iterable[str]) -> bool:
    """Allow this thread and its subprocesses to write only to these files and folders. False if that failed."""
    if not (known := version()):
        return False
    libc = ctypes.CDLL(None)
    on_files = _WRITE_FILE | (_TRUNCATE if known >= 3 else 0)
    on_folders = on_files | _REMOVE_OR_MAKE | (_MOVE if known >= 2 else 0)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("Q", on_folders), ctypes.c_size_t(8), 0)
    for path in filter(os.path.exists, paths):
        descriptor = os.open(path, os.O_PATH)
        access = on_folders if stat.S_ISDIR(os.fstat(descriptor).st_mode) else on_files
        libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_restricted = libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0
    libc.close(ruleset)
    return bool(is_restricted)
