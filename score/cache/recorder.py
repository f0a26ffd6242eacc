"""Record the files and environment variables that a user's code reads while a stage trains.

An audit hook sees the files that Python opens. A native library, such as safetensors or h5py, opens them without an
audit event, so `sys.monitoring` also reports each call whose first argument is the path of a file.
"""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from score.cache.reads import VARIABLE_PREFIX, Reads, hash_input, hash_user_modules, name_path
from score.io.ownership import is_library_file, is_package_file, is_user_file

KERNEL_DIRECTORIES = ("/proc/", "/sys/")
UNRECORDED_MODULES = ("importlib", "_frozen_importlib", "torch._dynamo", "torch._inductor", "triton", "warnings")
"""What these read on the user's behalf is code, a compiler's cache, or a source line for a message."""
EXISTENCE_CHECKS = {"exists", "isfile", "is_file"}
ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__
ACTIVE_RECORDERS: list["Recorder"] = []


class Recorder:
    """The inputs that the user's code has read during one stage.

    Args:
        ignored_paths: Files and directories whose contents are part of the stage's key already.
    """

    def __init__(self, ignored_paths: Iterable[Path]) -> None:
        self.ignored_paths = tuple(ignored_paths)
        self.inputs: Reads = {}
        self.written_names: set[str] = set()
        self.thread_state = threading.local()
        self.base_frame: FrameType | None = None

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Ignore this thread's events, since hashing an input reads it."""
        self.thread_state.is_suspended = True
        try:
            yield
        finally:
            self.thread_state.is_suspended = False

    def is_user_call(self, frame: FrameType | None) -> bool:
        """Return whether the user's code, directly or through libraries, is what executes `frame`."""
        if getattr(self.thread_state, "is_suspended", False):
            return False
        with self.suspend():
            while frame and frame is not self.base_frame:
                if str(frame.f_globals.get("__name__")).startswith(UNRECORDED_MODULES):
                    return False
                if is_user_frame(frame):
                    return True
                frame = frame.f_back
        return frame is None  # another thread, which the user's code may have started

    def add_path(self, path: str | bytes | os.PathLike, is_written: bool = False) -> None:
        """Record a file or a directory, unless it is a library's, the kernel's or already in the key."""
        with self.suspend():
            absolute_path = Path(os.fsdecode(path)).absolute()
            text = str(absolute_path)
            if text.startswith(KERNEL_DIRECTORIES) or absolute_path.suffix == ".pyc" or not is_user_file(text):
                return
            if any(absolute_path.is_relative_to(ignored) for ignored in self.ignored_paths):
                return
            name = name_path(absolute_path)
            if is_written:
                self.written_names.add(name)
            elif name not in self.inputs:
                self.inputs[name] = hash_input(name)

    def add_variable(self, variable: str) -> None:
        """Record an environment variable."""
        name = VARIABLE_PREFIX + variable
        if name not in self.inputs:
            with self.suspend():
                self.inputs[name] = hash_input(name)

    def add_named_files(self, strings: Iterable[str], directories: Iterable[Path]) -> None:
        """Record each of `strings` that is the path of a file in one of `directories`."""
        for directory in directories:
            for string in strings:
                if os.path.isfile(directory / string):  # noqa: PTH113 (Path.is_file raises on a very long string)
                    self.add_path(directory / string)

    def get_reads(self) -> Reads:
        """Return the recorded inputs and the user's loaded modules, without the files that the stage wrote."""
        with self.suspend():
            reads = hash_user_modules() | self.inputs
        return {name: reads[name] for name in sorted(reads) if name not in self.written_names}


def is_user_frame(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    if path.startswith("<"):  # a notebook's cell, or code that a library generates
        return frame.f_globals.get("__name__") == "__main__"
    return is_user_file(path)


def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not ACTIVE_RECORDERS or event not in ("open", "os.listdir", "os.scandir", "subprocess.Popen"):
        return
    recorder = ACTIVE_RECORDERS[-1]
    if not recorder.is_user_call(sys._getframe(1)):
        return
    if event == "subprocess.Popen":
        recorder.add_named_files(map(os.fsdecode, arguments[1]), [Path.cwd()])
    elif isinstance(arguments[0], str | bytes | os.PathLike):
        recorder.add_path(arguments[0], event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)))


def handle_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
    """Record a call's first argument if it is a file. In the user's code, any local variable may hold that path."""
    frame, recorder = sys._getframe(1), ACTIVE_RECORDERS[-1]
    if is_user_frame(frame):
        values = [first_argument, *frame.f_locals.values()]
    elif is_path(first_argument) and not is_package_file(code.co_filename) and not is_standard_library(frame):
        values = [first_argument]
    else:
        return sys.monitoring.DISABLE  # for this call site, which keeps the training step at full speed
    is_existence_check = getattr(function, "__name__", None) in EXISTENCE_CHECKS
    for value in filter(is_path, values):
        is_file = os.path.isfile(value)  # noqa: PTH113
        is_absent = is_existence_check and value is first_argument and not os.path.exists(value)  # noqa: PTH110
        if (is_file or is_absent) and recorder.is_user_call(frame):
            recorder.add_path(value)
    return None


def is_path(value: Any) -> bool:
    return issubclass(type(value), str | bytes | PurePath)


def is_standard_library(frame: FrameType) -> bool:
    top_level_name = str(frame.f_globals.get("__name__")).partition(".")[0]
    return top_level_name in sys.stdlib_module_names and is_library_file(frame.f_code.co_filename)


def handle_environment_lookup(code: CodeType, offset: int) -> None:
    """Record a variable that the user's code reads itself. Libraries read many that change no result."""
    lookup_frame = sys._getframe(1)
    caller = lookup_frame.f_back
    while caller and is_standard_library(caller):
        caller = caller.f_back
    if caller and is_user_frame(caller):
        ACTIVE_RECORDERS[-1].add_variable(os.fsdecode(lookup_frame.f_locals["key"]))


@cache
def install_hooks() -> int:
    """Register the callbacks, and return the `sys.monitoring` tool ID that they use."""
    sys.addaudithook(handle_audit_event)
    tool_id = next(tool_id for tool_id in (4, 3, 2) if sys.monitoring.get_tool(tool_id) is None)
    sys.monitoring.use_tool_id(tool_id, "score")
    sys.monitoring.register_callback(tool_id, sys.monitoring.events.CALL, handle_call)
    sys.monitoring.register_callback(tool_id, sys.monitoring.events.PY_START, handle_environment_lookup)
    return tool_id


@contextmanager
def record_reads(recorder: Recorder | None) -> Iterator[None]:
    """Record into `recorder` what the calls in this block read. With None, record nothing."""
    if recorder is None:
        yield
        return
    tool_id, events = install_hooks(), sys.monitoring.events
    recorder.inputs = hash_user_modules() | recorder.inputs  # the user may edit one while the stage trains
    recorder.base_frame = sys._getframe(2)
    ACTIVE_RECORDERS.append(recorder)
    sys.monitoring.set_events(tool_id, events.CALL)
    sys.monitoring.set_local_events(tool_id, ENVIRONMENT_LOOKUP, events.PY_START)
    sys.monitoring.restart_events()
    try:
        yield
    finally:
        if len(ACTIVE_RECORDERS) == 1:
            sys.monitoring.set_events(tool_id, events.NO_EVENTS)
            sys.monitoring.set_local_events(tool_id, ENVIRONMENT_LOOKUP, events.NO_EVENTS)
        ACTIVE_RECORDERS.remove(recorder)
