"""Keeps a checked script from sending anything: to the hub, to a tracker, or through another program.

From Python, email and HTTP requests other than GET and HEAD raise `PermissionError`, except signing in and listing
files on the hub. Only common programs are caught, through `PATH`. Other connections are not restricted.
"""

import errno
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainguard.compat.after_import import after_import
from trainguard.sandbox import inside, programs

Function = Callable[..., Any]

_TRACKERS_OFF = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "COMET_START_ONLINE": "0"}
_TRACKERS_OFF |= {"NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
_ONLY_READS = re.compile(r"/paths-info/|/(token|login)/?(\?|$)|/oauth2?/")
"""Requests that are a POST or a PUT, though they only list files or sign in to download."""
_HUB_WRITES = (
    *("create_repo", "create_commit", "create_branch", "create_tag", "upload_file", "upload_folder"),
    *("upload_large_folder", "delete_repo", "delete_file", "delete_folder", "update_repo_settings"),
)
# These become no-ops, so that a script that publishes before it trains can continue.
_SKIPPED = {
    "huggingface_hub.hf_api": (*_HUB_WRITES, *(f"HfApi.{name}" for name in _HUB_WRITES)),
    "datasets": ("Dataset.push_to_hub", "DatasetDict.push_to_hub"),
}
# Programs that act on another machine or through a daemon, with shell patterns for the arguments that do so.
_REMOTE_PROGRAMS = {
    **dict.fromkeys(("ssh", "scp", "sftp", "sbatch", "srun", "salloc", "scancel", "qsub", "bsub", "at"), "*"),
    **dict.fromkeys(("docker", "podman", "kubectl", "systemd-run", "tmux", "screen", "sudo", "sendmail", "mail"), "*"),
    **dict.fromkeys(("aws", "gsutil", "gcloud", "az", "azcopy", "rclone", "s5cmd", "gh"), "*"),
    "git": '*" push "*',
    "rsync": "*:*",
    "curl": '*" -"[TdFX]*|*" -"[a-zA-Z][TdFX]" "*|*" --"upload*|*" --"data*|*" --"form*|*" --"json*|*" --"request*',
    "wget": '*" --"post-*|*" --"method*',
}
_QUERY_ARGUMENTS = '" config "*|" auth "*|" account "*|" --version "'
"""Libraries look for a cloud's credentials with these."""


def forbid_uploads() -> None:
    """For the rest of this process."""
    os.environ.update(_TRACKERS_OFF)
    if os.environ.get("MLFLOW_TRACKING_URI"):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{inside.session().shared}/mlflow.db"
    for module, names in _SKIPPED.items():
        after_import(module, partial(_replace, dict.fromkeys(names, _skip)))
    after_import("transformers.utils.hub", lambda module: _skip_pushes(module.PushToHubMixin))
    after_import("wandb", partial(_replace, {"init": _init_disabled}))
    after_import("http.client", partial(_replace, {"HTTPConnection.putrequest": _put_request}))
    after_import("aiohttp", partial(_replace, {"ClientSession._request": _put_request}))
    after_import("smtplib", partial(_replace, {"SMTP.sendmail": lambda *_, **__: _refuse("an email")}))
    transports = ("HTTPTransport.handle_request", "AsyncHTTPTransport.handle_async_request")
    for module in ("httpx", "httpx2"):
        after_import(module, partial(_replace, dict.fromkeys(transports, _handle_request)))
    if "huggingface_hub" in sys.modules:  # It caches the functions that were imported from it.
        for name in _HUB_WRITES:
            vars(sys.modules["huggingface_hub"]).pop(name, None)
    if os.name == "posix":  # On Windows, only known read-only programs are started.
        programs.before_start.append(_put_stubs_first)


def stop_program() -> None:
    """What a stub runs."""
    inside.refuse(f"runs `{' '.join(sys.argv[1:])}`, which could upload or act outside the check")


def _skip_pushes(kind: Any) -> None:
    """Transformers 4.57 copies the method into the subclasses."""
    if "push_to_hub" in vars(kind):
        _replace({"push_to_hub": _skip}, kind)
    for each in kind.__subclasses__():
        _skip_pushes(each)


def _replace(replacements: dict[str, Function], module: Any) -> None:
    for path, instead in replacements.items():
        *parents, name = path.split(".")
        with suppress(AttributeError):  # The request that it would make is still refused.
            owner = reduce(getattr, parents, module)
            setattr(owner, name, _wrapper(getattr(owner, name), instead))


def _wrapper(original: Function, instead: Function) -> Function:
    return wraps(original)(lambda *args, **kwargs: instead(original, *args, **kwargs))


def _skip(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    name = kwargs.get("repo_id") or next((each for each in args if isinstance(each, str)), "")
    print(f"trainguard: {original.__name__} is skipped in a check", file=sys.stderr)
    return SimpleNamespace(repo_id=name, url="", commit_url="", oid="")


def _init_disabled(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The argument overrides the environment variable, and wandb uploads from a separate process."""
    return original(*args, **kwargs | {"mode": "disabled"})


def _put_request(original: Function, connection: Any, /, method: str, url: Any, *args: Any, **kwargs: Any) -> Any:
    _require_reading(method, str(url), getattr(connection, "host", None) or getattr(url, "host", "a server"))
    return original(connection, method, url, *args, **kwargs)


def _handle_request(original: Function, transport: Any, /, request: Any) -> Any:
    _require_reading(request.method, request.url.path, request.url.host)
    return original(transport, request)


def _require_reading(method: str, path: str, host: str) -> None:
    if method.upper() not in ("GET", "HEAD", "OPTIONS") and not _ONLY_READS.search(path):
        _refuse(f"a {method.upper()} request to {host}")


def _refuse(what: str) -> None:
    raise PermissionError(errno.EPERM, f"trainguard did not send {what}, as a check uploads nothing")


def _put_stubs_first(environment: dict[str, str]) -> None:
    """Through `PATH`, the stubs also reach the programs that a shell script starts."""
    folder, search_path = Path(inside.session().shared, "bin"), environment.get("PATH", os.defpath)
    if str(folder) in search_path.split(os.pathsep):
        return
    folder.mkdir(exist_ok=True)
    stop = shlex.join([sys.executable, "-c", f"import {__name__} as stub; stub.stop_program()"])
    for name, pattern in _REMOTE_PROGRAMS.items():
        if not (folder / name).exists() and (real := shutil.which(name, path=search_path)):
            lines = ["#!/bin/sh", f'case " $* " in {_QUERY_ARGUMENTS}) ;; {pattern}) exec {stop} {name} "$@";; esac']
            (folder / name).write_text("\n".join([*lines, f'exec {shlex.quote(real)} "$@"\n']))
            (folder / name).chmod(0o755)
    environment["PATH"] = f"{folder}{os.pathsep}{search_path}"
