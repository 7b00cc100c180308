"""Runs a check in a process that has a private, copy-on-write view of the file system. Imports no training library.

The first of these views that works is used:
- Overlay mounts, on Linux 5.12+ with user namespaces. They redirect every write.
- A link tree, in Docker or on other Linux 5.19+ with Landlock. Python's writes are redirected, other programs' if the
  path is relative or on their command line, and native code's if the path is relative or the library is in `native.py`.
  seccomp and Landlock refuse the rest.
- A link tree without those, as on macOS, or a copy tree on Windows. Other programs start only if they are known to just
  read. Native code that is not in `native.py` can write to the original files.

The changes are kept in a `trainguard-*` temporary folder, which is removed even after SIGKILL. So checks can run beside
each other or beside a real run. No `.pyc` files are written. The view is not a security boundary.
"""
