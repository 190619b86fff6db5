"""Imports torch once, and forks a child for each script that it is asked to run.

`forked.py` starts this program. A request is one line of JSON on stdin. The answer is two lines on
stdout: the child's pid, and then its return code. Nothing of this project is imported here, so a
plain run is free of it.
"""

import ctypes
import functools
import gc
import importlib.util
import json
import operator
import os
import sys
import types

PRELOADED = ("torch", "torch._dynamo")  # the first optimizer imports Dynamo, which takes seconds


class RunAsMain(SystemExit):
    """Raising this runs a script the way `python SCRIPT` does, and exits with its status.

    The interpreter reads `code` only after it has unwound every frame, and each callable between
    there and the script is written in C. So the script's stack and tracebacks hold no frame of
    ours, which `runpy` and `exec` cannot offer.
    """

    code = property(operator.methodcaller("run"))

    def __init__(self, script):
        fopen, run_file = ctypes.CDLL(None).fopen, ctypes.pythonapi.PyRun_SimpleFileExFlags
        fopen.restype = ctypes.c_void_p
        run_file.restype = abs  # it returns -1 after an exception, for which python exits with 1
        path = os.fsencode(script)
        file, close_file = ctypes.c_void_p(fopen(path, b"rb")), True
        self.run = functools.partial(run_file, file, path, close_file, None)


def serve():
    """Returns only in a child, with the request that the child is to run."""
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def start_like_python(argv, cwd, env, stdout, stderr):
    """Does what the interpreter does before it runs a script."""
    os.setsid()
    os.chdir(cwd)
    for number, (path, mode) in enumerate([(os.devnull, "rb"), (stdout, "ab"), (stderr, "ab")]):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:], sys.orig_argv[1:] = argv, argv
    sys.modules["__main__"] = types.ModuleType("__main__")
    paths = env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [path for path in paths if path and path not in sys.path]
    sys.dont_write_bytecode = False  # or each child would compile the probe again
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.path.insert(0, os.path.dirname(os.path.realpath(argv[0])))


if __name__ == "__main__":
    sys.path.remove("")
    for name in PRELOADED:
        importlib.import_module(name)
    gc.collect()
    gc.freeze()  # a child's collections would otherwise copy every page of these objects
    request = serve()
    start_like_python(**request)
    raise RunAsMain(request["argv"][0])
