"""With this folder on PYTHONPATH, trainguard's own code finds none of the modules and functions that Windows lacks.

The libraries keep them, as they know that they are on a POSIX system. Paths and open files behave as on that system.
"""

import builtins
import multiprocessing
import re
import sys
import types

_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
_NAMES = {
    "os": r"O_(?!APPEND|CREAT|EXCL|RDONLY|RDWR|TRUNC|WRONLY)\w+|W[A-Z]+|POSIX_\w+|(posix|sched|eventfd|pidfd)_\w+"
    r"|[gs]et(e|re|res)?[ugs]id|[gs]etpg\w+|[gs]et(groups|priority|_blocking)|\w+xattr|[fl]?chown|f?statvfs|f?pathconf"
    r"|fork\w*|register_at_fork|killpg|wait[34]?|waitid|nice|sysconf\w*|confstr|uname|getloadavg|mkfifo|mknod|lockf"
    r"|p(read|write)v?|sendfile|copy_file_range|memfd_create|fch(dir|mod)|fdatasync|fwalk|sync|pipe2|openpty|environb",
    "signal": r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$)\w+|pthread_\w+|sig(?!nal$)\w+|alarm|pause|[gs]etitimer",
    "select": r"e?poll|E?POLL\w+",
    "socket": r"AF_UNIX|SO_PEERCRED|(send|recv)_fds",
    "mmap": r"(MAP|PROT|MADV)_\w+",
    "time": r"clock_\w+|CLOCK_\w+|tzset",
    "sys": r"abiflags|[gs]etdlopenflags",
}
_import = builtins.__import__


def _without_posix(module):
    class Module(types.ModuleType):
        def __getattr__(self, name):
            if re.fullmatch(_NAMES[module.__name__], name):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return "win32" if (module, name) == (sys, "platform") else getattr(module, name)

        def __setattr__(self, name, value):
            setattr(module, name, value)

    return Module(module.__name__)


def _import_for_trainguard(name, globals=None, locals=None, fromlist=(), level=0):
    is_own = str((globals or {}).get("__name__")).partition(".")[0] == "trainguard"
    if is_own and name in _MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = _import(name, globals, locals, fromlist, level)
    return _without_posix(module) if is_own and name in _NAMES else module


builtins.__import__ = _import_for_trainguard
multiprocessing.set_start_method("spawn")
