"""Measure the time and the peak memory of re-ranking at MSMT17's size: `python -m benchmarks.reranking [DIM]`."""

import resource
import sys
import time

import numpy as np
import pandas as pd
import torch

import score

NUM_QUERIES, GALLERY_SIZE, NUM_IDENTITIES, NUM_CAMERAS = 11_659, 82_161, 3060, 15


def main(dim: int = 2048) -> None:
    """Evaluate random features that cluster by identity, as tensors like those of a run."""
    rng = np.random.default_rng(0)
    labels = rng.integers((NUM_IDENTITIES, NUM_CAMERAS), size=(NUM_QUERIES + GALLERY_SIZE, 2))
    table = pd.DataFrame(labels, columns=["person", "camera"])
    features = rng.standard_normal((len(table), dim), dtype=np.float32)
    features *= (dim / 16) ** 0.25  # at this noise level, identities overlap about equally in any dimension
    features += rng.standard_normal((NUM_IDENTITIES, dim), dtype=np.float32)[table.person]
    query, gallery = torch.from_numpy(features).split([NUM_QUERIES, GALLERY_SIZE])
    for rerank in (False, True):
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        scores = score.evaluate(query, gallery, table[:NUM_QUERIES], table[NUM_QUERIES:], rerank=rerank)
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux reports KiB
        print(
            f"dim={dim} rerank={rerank}: mAP {scores.mAP:.1f}, {time.perf_counter() - start_time:.0f} s "
            f"({time.process_time() - start_cpu_time:.0f} s of CPU time), peak resident memory {peak_gigabytes:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
