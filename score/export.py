"""Export an encoder to ONNX, and check its output against PyTorch's."""

import json
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from score import __version__
from score.errors import ScoreError, check_choice
from score.io.files import atomic_write
from score.methods.base import Method
from score.model import MEAN, STD, Encoder, normalize_images
from score.retrieval.loading import get_lineage, load_encoder

TOLERANCE = 1e-4
PREPROCESSING = {"uint8": "none", "float32": "(pixels / 255 - mean) / std"}
"""By input type, what the caller applies to the resized pixels."""


class ONNXWrapper(nn.Module):
    """An encoder with its input normalization and its projection, as one module to export.

    Attributes:
        encoder: The encoder.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB images [n, 3, h, w], uint8 or ImageNet-normalized float32, to L2-normalized features [n, d]."""
        if images.dtype == torch.uint8:
            images = normalize_images(images.float())
        return self.encoder.project(self.encoder(images).unit)


def build_metadata(encoder: Encoder, model_id: str, input_type: str) -> dict[str, str]:
    """Return the ONNX model's metadata: how to prepare its input, and which model's features it produces."""
    metadata = {
        "model_id": model_id,
        "backbone": encoder.name,
        "height": str(encoder.size[0]),
        "width": str(encoder.size[1]),
        "feature_dim": str(encoder.dim),
        "input_type": input_type,
        "layout": "NCHW",
        "channel_order": "RGB",
        "resize": "bicubic with antialiasing, as Pillow's Image.resize",
        "preprocessing": PREPROCESSING[input_type],
        "score_version": __version__,
    }
    if input_type == "float32":
        metadata |= {"mean": json.dumps(MEAN), "std": json.dumps(STD)}
    return metadata


def is_exported_model(path: Path) -> bool:
    """Return whether a file has the input and output of an earlier export, and so may be overwritten."""
    import onnx

    try:
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
    except Exception:  # a file of any other format
        return False
    return [value_info.name for value_info in (*graph.input, *graph.output)] == ["images", "features"]


def export_onnx(
    encoder: str | PathLike[str],
    out: str | PathLike[str],
    method: str | type[Method] | None = None,
    input_type: str = "uint8",
) -> float:
    """Export an encoder to ONNX in float32, and verify it with ONNX Runtime.

    The model's input is `images`, RGB [batch, 3, h, w]. Its output is `features`, L2-normalized [batch, d].

    Args:
        encoder: A run, the directory of a run or a stage, or an encoder file.
        out: The file to write. An existing file is overwritten only if it is an earlier export.
        method: The method's class or "file.py:Class", if it modified the network or registers the backbone.
        input_type: "uint8" for raw pixels, or "float32" for ImageNet-normalized ones, which trackers supply.

    Returns:
        The largest absolute difference from PyTorch's features, at another batch size than the one that was traced.
    """
    check_choice("input_type", input_type, PREPROCESSING)
    try:
        import onnxruntime
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    except ImportError as error:
        raise ScoreError('ONNX export needs the onnx extra. In the checkout, run: pip install ".[onnx]"') from error
    output_path = Path(out).expanduser()
    if output_path.exists() and not is_exported_model(output_path):
        raise ScoreError(f"out={output_path} already exists, and is not an exported model. Choose another file name.")

    embedder = load_encoder(encoder, "cpu", "float32", method)
    network = embedder.encoder
    model = ONNXWrapper(network.configure_device(torch.device("cpu"), torch.float32, torch.contiguous_format)).eval()
    rng = np.random.default_rng(0)
    images = torch.from_numpy(rng.integers(256, size=(3, 3, *network.size), dtype=np.uint8))
    if input_type == "float32":
        images = normalize_images(images)
    expected = model(images).numpy()
    with atomic_write(output_path) as temporary_path:
        program = torch.onnx.export(
            model,
            (images[:2],),
            verbose=False,
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
        )
        assert program
        ClearMetadataAndDocStringPass()(program.model)  # the exporter's metadata contains local file paths
        program.model.metadata_props.update(build_metadata(network, get_lineage(embedder).model_ids[-1], input_type))
        program.save(temporary_path, external_data=False)

        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        actual = session.run(None, {"images": images.numpy()})[0]
        difference = float(np.abs(actual - expected).max())
        if not difference <= TOLERANCE:  # also true for NaN
            raise ScoreError(
                f"The ONNX model's features differ from PyTorch's by {difference:.1e} (tolerance {TOLERANCE:.0e}), so "
                f"out={output_path} was not written. Use `score.load_encoder` for this encoder instead."
            )
    return difference
