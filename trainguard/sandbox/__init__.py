"""Runs a check in a process that has a private, copy-on-write view of the file system. Imports no training library.

There are three kinds of view: kernel overlay mounts, a tree of symlinks, and a tree of copies for Windows.
"""
