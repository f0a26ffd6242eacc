"""Fixtures for all tests, and the profile that the notebooks use under nbval."""

import gc
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import score

os.environ["SCORE_PROFILE"] = "smoke"  # read by each notebook's parameters cell
ROOT = Path(__file__).parent

# A process has one fork server, which the first test that uses a DataLoader or a child process starts.
multiprocessing.set_forkserver_preload(
    ["score.runs.runner", "score.methods.score", "torch._dynamo", "joblib", "pytest"]
)


def pytest_ignore_collect(collection_path, config):
    """Unless paths are given, nbval skips the notebooks that test_all_pipeline.py executes on the same profile."""
    if collection_path.suffix == ".ipynb" and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return collection_path.stem in yaml.safe_load((ROOT / "params.yaml").read_text())["notebooks"] or None
    return None


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection traverses the objects of the imported libraries


def pytest_sessionfinish():
    gc.unfreeze()  # or nanobind reports Triton's frozen objects as leaks


@pytest.fixture(scope="session")
def preloaded_python():
    """The path of a `python` that starts kernels and pipeline commands quickly. Its directory also has `dvc`."""
    script_path = str(ROOT / "tests/preloaded_python.py")
    with tempfile.TemporaryDirectory() as directory:  # pytest's own directories can be too long for a socket's path
        python_path, socket_path = Path(directory, "python"), f"{directory}/socket"
        client_command = shlex.join([sys.executable, "-I", script_path, "run", socket_path])
        python_path.write_text(f'#!/bin/sh\nSCORE_TEST_PYTHON="$0" exec {client_command} "$@"\n')
        python_path.chmod(0o755)
        Path(directory, "dvc").symlink_to(Path(sys.executable).with_name("dvc"))
        server_command = [sys.executable, "-I", "-u", script_path, "serve", socket_path]
        with subprocess.Popen(server_command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield python_path
            finally:
                server.terminate()


@pytest.fixture(scope="session", autouse=True)
def ignore_monkeypatches():
    """Tests patch the package to observe or interrupt it, and expect unchanged cache keys. Subprocesses do not."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("score.cache.versions.iter_patches", lambda module, statements: ())
        yield


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def make_dataset():
    """Return a function that writes a small manifest dataset of noisy color patches, 8 images per identity."""

    def write_dataset(directory, seed=0, num_identities=10, num_train_identities=6, num_outfits=1):
        rng = np.random.default_rng(seed)
        (directory / "images").mkdir(parents=True)
        rows = []
        for identity in range(num_identities):
            outfit_images = rng.uniform(0, 255, (num_outfits, 4, 2, 3)).repeat(4, 1).repeat(4, 2)
            for index in range(8):
                outfit = index // 2 % num_outfits
                path = f"images/{identity}_{index}.bmp"
                pixels = outfit_images[outfit] + rng.normal(0, 50, (16, 8, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / path)
                test_split = "query" if index < 2 else "gallery"
                split = "train" if identity < num_train_identities else test_split
                rows.append((path, identity, index % 2, outfit if num_outfits > 1 else "", split))
        table = pd.DataFrame(rows, columns=["path", "person", "camera", "outfit", "split"])
        table.to_csv(directory / "manifest.csv", index=False)
        return directory

    return write_dataset


@pytest.fixture(scope="session")
def stream(tmp_path_factory, make_dataset):
    """The directories of three datasets that no test may modify. The second has two outfits per identity."""
    root = tmp_path_factory.mktemp("stream")
    return [make_dataset(root / name, seed, num_outfits=1 + seed % 2) for seed, name in enumerate(["a", "b", "c"])]


@pytest.fixture(scope="session")
def shared_data_manager(shared_store):
    """A `store` argument for the shared cache, with which the datasets of `stream` are opened and validated once."""
    from score.cache.store import Store
    from score.data_manager.manager import DataManager

    return DataManager(Store(shared_store))


@pytest.fixture
def train(shared_store, shared_data_manager, stream):
    """Return `score.train` with the smoke profile, and by default the CPU, `stream` and the shared cache."""

    def train_smoke_run(method="score", data=stream, store=shared_store, device="cpu", **settings):
        is_stream = isinstance(data, list) and all(source in stream for source in data)
        if store is shared_store and is_stream and not settings.keys() & {"unseen", "after"}:
            store = shared_data_manager
        return score.train(method, "smoke", data, store=store, device=device, **settings)

    return train_smoke_run
