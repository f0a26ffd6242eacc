"""Count parameters and floating-point operations. A multiply-add is two operations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from score.io.filenames import ENCODER_FILE
from score.methods.base import Method
from score.methods.loader import load_method
from score.methods.registry import METHODS
from score.model import Encoder
from score.retrieval.encoder_file import read_encoder
from score.runs.results import Run
from score.runtime import Runtime


def count_convolution_backward(*arguments: Any, **_: Any) -> int:
    """Count one forward pass per gradient. Torch's own formula ignores `groups` in the gradient of the weights."""
    output_shape, input_shape, weight_shape, *_other, is_transposed, _padding, _groups, gradient_mask = arguments
    return sum(gradient_mask[:2]) * conv_flop_count(input_shape, weight_shape, output_shape, is_transposed)


def count_flops(operation: Callable[[], Any]) -> int:
    """Count the operations of the matrix products and convolutions in `operation`, including any backward pass.

    Attention is computed by plain matrix products, because `FlopCounterMode` counts 0 for a fused kernel that it has no
    formula for, such as that of `nn.MultiheadAttention` on a CPU.
    """
    formulas = {torch.ops.aten.convolution_backward: count_convolution_backward}
    was_fast_path_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        ):
            operation()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast_path_enabled)
    return counter.get_total_flops()


def count_parameters(*modules: nn.Module, trainable_only: bool = False) -> int:
    """Count the parameters of `modules`, each once even if it is shared."""
    parameters = nn.ModuleList(modules).parameters()
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad or not trainable_only)


def measure_encoder(run: Run, method: str | type[Method] | None = None) -> dict[str, float]:
    """Measure a run's final encoder, without a method's retrieval projection. It needs no dataset.

    Args:
        run: A run in the cache, a saved run, or a scorecard.
        method: For a saved run, the user's method if it modified the network.

    Returns:
        "Parameters (M)", and "Inference (MFLOPs)" for one image. Both are NaN for a scorecard of a user's method,
        whose network is unknown.
    """
    method_spec = run.evaluator.plan.method if run.evaluator else load_method(method or "sft")
    with method_spec.import_scope.activate(), torch.random.fork_rng([]), torch.no_grad():
        if (run.directory / ENCODER_FILE).is_file():
            runtime = Runtime.from_settings("cpu", "float32")
            encoder = read_encoder(run.directory / ENCODER_FILE, runtime, method_spec.method_class)
        elif run.name in METHODS:  # no built-in method modifies the network
            encoder = Encoder.from_config(run.settings)
        else:
            return {"Parameters (M)": math.nan, "Inference (MFLOPs)": math.nan}
        num_flops = count_flops(lambda: encoder.eval()(torch.zeros(1, 3, *encoder.size)))
    return {"Parameters (M)": count_parameters(encoder) / 1e6, "Inference (MFLOPs)": num_flops / 1e6}
