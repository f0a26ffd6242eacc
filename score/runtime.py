"""The device, the precision and compilation. They enter a result's cache key only through the settings."""

import ctypes
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from score.errors import ScoreError
from score.io.progress import log_message

MIN_PIXELS_TO_COMPILE = {"cuda": 2e10, "cpu": 2e9}
"""The number of input pixels in one stage above which compiling saves more time than it takes."""


@dataclass(frozen=True)
class Runtime:
    """The device that a run executes on, and how it uses that device.

    Attributes:
        device: The device of the networks and the batches.
        dtype: The autocast precision of the backbone.
        compile: When to use `torch.compile`: "auto", "always" or "never".
        channels_last: Whether images and convolution weights use the channels-last memory format.
        use_fast_path: Whether to use batch-norm folding, a fused optimizer and CUDA graphs. The benchmarks' baselines
            disable it.
        use_winograd: Whether a ResNet uses `WinogradConv2d`.
    """

    device: torch.device
    dtype: torch.dtype
    compile: str = "never"
    channels_last: bool = True
    use_fast_path: bool = True
    use_winograd: bool = False

    @classmethod
    def from_settings(cls, device: str = "auto", precision: str = "auto", compile: str = "never") -> "Runtime":
        """Resolve the settings of the same names for this machine.

        Args:
            device: "auto", "cpu", "cuda" or "cuda:N".
            precision: The name of a torch dtype, or "auto": bfloat16 on GPUs from Ampere on and on CPUs with
                AVX-512 BF16, float16 on older GPUs, and float32 on other CPUs.
            compile: "auto", "always" or "never".

        Returns:
            The runtime.
        """
        torch_device = choose_device(device)
        if precision == "auto" and torch_device.type == "cuda":
            precision = "bfloat16" if torch.cuda.get_device_capability(torch_device)[0] >= 8 else "float16"
        elif precision == "auto":
            precision = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
        if compile == "always" and not can_compile(torch_device):
            raise ScoreError(
                "compile=always needs a C++ compiler, Python's headers and, on a GPU, Triton and compute capability "
                "8.0 or later. Install what is missing, or set compile=auto."
            )
        return cls(torch_device, getattr(torch, precision), compile)

    def select_convolutions(self, winograd: str, precision: str) -> "Runtime":
        """Resolve the setting `winograd`.

        Args:
            winograd: "always", "never", or "auto", which applies if `precision` is "auto" and selected float32. That
                happens only on a CPU without bfloat16.
            precision: The setting from which `dtype` was resolved.

        Returns:
            A copy with `use_winograd` set.
        """
        is_float32 = self.dtype == torch.float32
        if winograd == "always" and not is_float32:
            raise ScoreError(
                f"winograd=always is too inaccurate in {self.dtype}. Set precision=float32, or set winograd=auto."
            )
        return replace(self, use_winograd=is_float32 and (winograd == "always" or winograd == precision == "auto"))

    @property
    def layout(self) -> torch.memory_format:
        """The memory format of images and convolution weights."""
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def should_compile(self, num_pixels: float) -> bool:
        """Return whether to compile a network that will process `num_pixels` input pixels in total."""
        exceeds_threshold = self.compile == "auto" and num_pixels >= MIN_PIXELS_TO_COMPILE[self.device.type]
        return self.compile == "always" or (exceeds_threshold and can_compile(self.device))

    def describe(self, precision: torch.dtype | None = None, threads: int = 0) -> str:
        """Describe the hardware and the precision.

        Args:
            precision: The precision to report. By default `dtype`.
            threads: The CPU thread count to report. 0 is torch's current count.

        Returns:
            A string such as "x86_64 CPU, 2 threads, float32".
        """
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            threads = threads or torch.get_num_threads()
            hardware = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
        return f"{hardware}, {str(precision or self.dtype).removeprefix('torch.')}"

    def preload_images(self, images: np.ndarray) -> Tensor:
        """Copy images to the GPU if they need less than a quarter of its free memory.

        Args:
            images: uint8 images, [n, 3, h, w], usually memory-mapped from the image cache.

        Returns:
            The images on the GPU, or else a CPU tensor that shares the array's memory.
        """
        # torch warns about read-only arrays, and a cache that is larger than memory is mapped read-only.
        with warnings.catch_warnings(action="ignore"):
            tensor = torch.from_numpy(images)
        if self.device.type == "cuda" and images.nbytes < torch.cuda.mem_get_info(self.device)[0] / 4:
            return tensor.to(self.device)
        return tensor

    @contextmanager
    def activate(self, deterministic: bool = False, threads: int = 0) -> Iterator[None]:
        """Set torch's global flags for a `with` block, and restore them and the RNG state on exit.

        Args:
            deterministic: Whether to use only deterministic algorithms. Otherwise cuDNN selects the fastest ones.
            threads: The number of CPU threads. 0 keeps the current number.

        Raises:
            ScoreError: If the block runs out of memory.
        """
        cuda_devices = [self.device] if self.device.type == "cuda" else []
        previous_flags = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
        previous_threads = torch.get_num_threads()
        torch.set_num_threads(threads or previous_threads)
        torch.backends.cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        try:
            with (
                torch.random.fork_rng(cuda_devices),
                torch.cuda.device(self.device if cuda_devices else -1),
                disable_malloc_trim(),
            ):
                yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise ScoreError(
                f"Out of memory on device={self.device}. Lower people_per_batch, or height and width. "
                "Finished stages remain in the cache."
            ) from error
        finally:
            torch.set_num_threads(previous_threads)
            torch.backends.cudnn.benchmark = previous_flags[0]
            if deterministic:
                torch.use_deterministic_algorithms(previous_flags[1])


def choose_device(name: str) -> torch.device:
    """Resolve the setting `device`.

    Args:
        name: "cpu", "cuda", "cuda:N", or "auto" for the GPU if the machine has one and the CPU otherwise.

    Returns:
        The device.

    Raises:
        ScoreError: If the device does not exist, or is a GPU that this torch build cannot use. In that case "auto"
            does not fall back to the CPU.
    """
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError as error:
        raise ScoreError(f"The setting device must be auto, cpu, cuda or cuda:N, not {name!r}.") from error
    if device.type == "cpu":
        return device
    num_gpus = torch.cuda.device_count()  # queries NVML, which works with any driver version
    if name == "auto" and not num_gpus:
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= num_gpus:
        raise ScoreError(
            f"device={name} is not available: the number of CUDA devices is {num_gpus}. "
            "Set device to auto, cpu or an existing CUDA device."
        )
    remedy = "Install a torch that suits it (see docs/install.md), or set device=cpu."
    if not torch.cuda.is_available():
        raise ScoreError(f"This torch is built for CUDA {torch.version.cuda}, and the GPU's driver is older. {remedy}")
    if not has_kernels(torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()):
        raise ScoreError(f"This torch has no kernels for the {torch.cuda.get_device_name(device)}. {remedy}")
    return device


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether a torch build can run on a GPU.

    A binary (sm_86) runs on its own and later minor versions of the same major version. PTX (compute_86) also runs on
    every later major version.

    Args:
        capability: The GPU's compute capability, (major, minor).
        architectures: The build's targets, from `torch.cuda.get_arch_list`. If none can be parsed, the result is True.
    """
    has_known_target = False
    for architecture in architectures:
        match = re.match(r"(sm|compute)_(\d+)(\d)", architecture)
        if match is None:
            continue
        has_known_target = True
        is_ptx = match[1] == "compute"
        major, minor = int(match[2]), int(match[3])
        if (major, minor) <= capability and (is_ptx or major == capability[0]):
            return True
    return not has_known_target


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Make glibc reuse freed memory. By default it maps each large tensor anew, which costs a page fault per 4 kB."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    # The parameter numbers of `mallopt`, from malloc.h.
    m_trim_threshold = -1
    m_mmap_threshold = -3
    m_mmap_max = -4
    libc.mallopt(m_mmap_max, 0)
    libc.mallopt(m_trim_threshold, -1)
    try:
        yield
    finally:  # restore the default, and the values that glibc's dynamic thresholds converge to
        libc.mallopt(m_mmap_max, 65536)
        libc.mallopt(m_mmap_threshold, 32 << 20)
        libc.mallopt(m_trim_threshold, 64 << 20)
        libc.malloc_trim(0)


@cache
def can_compile(device: torch.device) -> bool:
    """Return whether `torch.compile` works on `device`.

    It compiles a small function, because finding a compiler is not sufficient: Python's headers may be missing.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        with torch.random.fork_rng([]):
            torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        log_message(f"torch.compile failed on {device}, so it is disabled: {str(error).strip().splitlines()[0]}")
        return False
    return True


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` for static shapes. Each stage and backbone recompiles it, so the recompile limit is raised."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
    return torch.compile(function, dynamic=False)


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy an array or a tensor to `device` without synchronizing with the kernels that are queued there."""
    tensor = torch.as_tensor(values if isinstance(values, Tensor) or values.flags.writeable else values.copy())
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
