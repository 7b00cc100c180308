"""Runs a check in a process that has a private, copy-on-write view of the file system. Imports no training library.

`docs/private-view.md` describes the three kinds of view, and what each refuses.
"""
