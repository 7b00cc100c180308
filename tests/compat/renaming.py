"""Renames a part of an imported library as a new release would, so that the library itself keeps working."""

import sys
from types import CodeType, FunctionType


def renamed(code, old, new):
    def each(value):
        if isinstance(value, CodeType):
            return renamed(value, old, new)
        if type(value) is tuple:
            return tuple(map(each, value))
        return new if type(value) is str and value == old else value

    parts = ("co_name", "co_names", "co_varnames", "co_cellvars", "co_freevars", "co_consts")
    return code.replace(**{part: each(getattr(code, part)) for part in parts})


def rename(monkeypatch, owner, old, new, *also):
    """In the class or module, in the other given ones, and in the code of all their functions."""
    for holder in (owner, *also):
        for member in list(vars(holder).values()):
            while isinstance(member := getattr(member, "__func__", member), FunctionType):
                if (code := renamed(member.__code__, old, new)) != member.__code__:
                    monkeypatch.setattr(member, "__code__", code)
                member = getattr(member, "__wrapped__", None)
        if old in vars(holder):
            monkeypatch.setattr(holder, new, vars(holder)[old], raising=False)
            monkeypatch.delattr(holder, old)


def rename_on_disk(monkeypatch, modules, old, new):
    """In the code that the modules' loaders read."""
    for name in modules:
        loader = sys.modules[name].__loader__
        code = renamed(loader.get_code(name), old, new)
        monkeypatch.setattr(loader, "get_code", lambda _, code=code: code, raising=False)
