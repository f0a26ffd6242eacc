"""A substitute for `python` that forks from a server, which has imported the libraries but not `score`.

The pipeline tests start about 70 kernels and commands, each of which would spend up to 5 seconds on imports and on
its exit. The fixture `preloaded_python` in conftest.py starts the server.

    python preloaded_python.py serve SOCKET
    python preloaded_python.py run SOCKET [ARGUMENTS OF PYTHON]
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading

LIBRARIES = (
    *("torch", "torch._dynamo", "pandas", "h5py", "joblib", "matplotlib.pyplot", "seaborn", "sklearn.manifold"),
    *("matplotlib.backends.backend_agg", "matplotlib.backends.backend_pdf", "fontTools.subset"),
    *("ipykernel.kernelapp", "ipykernel.debugger", "ipywidgets", "papermill", "pylatexenc.latexencode"),
)
FORKED_MODULES = ("score.study.pipeline", "ipykernel_launcher", "submitit.core._submit")
"""`python -m` forks for these modules. Any other command gets a new interpreter."""


def run_client(socket_path, arguments):
    """Run `python *arguments` with this process's environment and standard streams, and exit with its exit code."""
    module_arguments = arguments[arguments.index("-m") + 1 :] if "-m" in arguments else [""]
    if module_arguments[0] not in FORKED_MODULES:
        os.execv(sys.executable, [sys.executable, *arguments])
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(socket_path)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([module_arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
    replies = connection.makefile()
    child_pid = int(replies.readline())
    signal.signal(signal.SIGINT, lambda number, frame: os.kill(child_pid, number))
    sys.exit(int(replies.readline() or 1))


def run_module(arguments):
    """Run `python -m *arguments` in this process, and return its exit code."""
    sys.argv = arguments
    try:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    except SystemExit as error:
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def exit_with_client(connection):
    connection.recv(1)
    os._exit(1)


def handle_request(connection):
    """In a forked child, adopt the client's streams, directory and environment, and run its module."""
    for stream_descriptor, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, stream_descriptor)
        os.close(descriptor)
    arguments, working_directory, environment = json.loads(connection.makefile().readline())
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [working_directory, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    sys.executable = environment["SCORE_TEST_PYTHON"]  # so that a command's kernel is forked too
    connection.sendall(b"%d\n" % os.getpid())
    threading.Thread(target=exit_with_client, args=(connection,), daemon=True).start()

    exit_code = run_module(arguments)
    atexit._run_exitfuncs()
    sys.__stdout__.flush()
    sys.__stderr__.flush()
    connection.sendall(b"%d\n" % exit_code)


def serve(socket_path):
    """Import `LIBRARIES`, print a line, and then fork a child for each connection."""
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # a kernel sets it before any import
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    listener = socket.create_server(socket_path, family=socket.AF_UNIX)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    listener.close()
                    handle_request(connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        run_client(sys.argv[2], sys.argv[3:])
