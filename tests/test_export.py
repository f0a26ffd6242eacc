"""The ONNX model as a tracker calls it."""

import json

import cv2
import numpy as np
import onnxruntime
import pytest
from helpers import run_cli

import score
from score.export import export_onnx
from score.retrieval.index_file import read_index


def read_metadata(path):
    return onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map


def test_float32_export_takes_a_trackers_input_and_both_forms_record_the_model(train, stream, tmp_path):
    run = train("score-plus", stream[:1], height=32, width=16)
    assert run_cli("export", run.directory, "--input-type", "float32", "--out", tmp_path / "float32.onnx") == 0
    session, metadata = (
        onnxruntime.InferenceSession(tmp_path / "float32.onnx"),
        read_metadata(tmp_path / "float32.onnx"),
    )
    (model_input,) = session.get_inputs()
    assert (model_input.type, model_input.shape) == ("tensor(float)", ["batch", 3, 32, 16])

    size = int(metadata["width"]), int(metadata["height"])
    paths = score.load_dataset(stream[0]).path.tolist()[::8]
    crops = [cv2.cvtColor(cv2.resize(cv2.imread(path), size), cv2.COLOR_BGR2RGB) for path in paths]
    normalized = (np.stack(crops) / 255 - json.loads(metadata["mean"])) / json.loads(metadata["std"])
    (features,) = session.run(None, {model_input.name: normalized.transpose(0, 3, 1, 2).astype(np.float32)})
    embedder = score.load_encoder(run, "cpu", "float32")
    np.testing.assert_allclose(features, embedder.embed(crops), atol=1e-4)
    assert (features @ embedder.embed(paths).T).argmax(1).tolist() == list(range(len(paths)))  # Pillow's resize

    export_onnx(run, tmp_path / "uint8.onnx")
    export_onnx(train("sft", stream[:1]), tmp_path / "other.onnx")
    uint8_metadata = read_metadata(tmp_path / "uint8.onnx")
    assert [uint8_metadata[name] for name in ("input_type", "height", "width")] == ["uint8", "32", "16"]
    assert metadata["model_id"] == uint8_metadata["model_id"] != read_metadata(tmp_path / "other.onnx")["model_id"]
    score.index(embedder, paths, tmp_path / "gallery.index")
    with read_index(tmp_path / "gallery.index") as database:
        assert database.get_model_ids() == [metadata["model_id"]]


def test_unknown_input_type_raises(tmp_path):
    with pytest.raises(score.ScoreError, match="input_type 'float16'"):
        export_onnx(tmp_path, tmp_path / "model.onnx", input_type="float16")
