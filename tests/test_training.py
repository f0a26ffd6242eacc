"""The trainer's guarantees, and its optimized path against eager float32."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_bitwise_equal, load_weights

import score
from score import trainer
from score.cache.image_cache import ImageCache
from score.data.transforms import augment_batch
from score.methods.score import Score
from score.runs.stage_training import begin_planned_stage, train_planned_stage
from score.runtime import Runtime
from score.step import TrainStep


def test_more_steps_reduce_the_loss(train, stream):
    short, longer = (train("score", stream[:1], epoch_steps=steps).losses.query("term == 'base'") for steps in (1, 20))
    assert longer.value.iloc[-1] < 0.8 * short.value.iloc[-1]


def test_same_seed_is_bitwise_equal_and_the_global_rng_state_is_preserved(train, tmp_path):
    rng_state = torch.get_rng_state()
    first, repeated, other_seed = train(), train(store=tmp_path), train(seed=1)
    assert_bitwise_equal(load_weights(first.directory), load_weights(repeated.directory))
    assert not first.losses.equals(other_seed.losses)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_stage_reads_only_its_own_training_images(train, stream, monkeypatch):
    run = train()
    loaded_paths = []
    load_array = ImageCache.load_array

    def record_load(image_cache):
        loaded_paths.extend(image_cache.paths)
        return load_array(image_cache)

    monkeypatch.setattr(ImageCache, "load_array", record_load)
    plan = run.evaluator.plan
    for stage_data, parent_directory, dataset_directory in zip(plan.stages, [None, *run.stages], stream, strict=False):
        train_planned_stage(plan, stage_data, parent_directory, trainer.Callback())
        assert loaded_paths == score.load_dataset(dataset_directory).query("split == 'train'").path.tolist()
        loaded_paths.clear()


def test_outfit_labels_do_not_affect_training(train, stream, tmp_path):
    relabeled = shutil.copytree(stream[1], tmp_path / "b")
    table = pd.read_csv(relabeled / "manifest.csv")
    table.assign(outfit=table.outfit.where(table.split != "train", table.index)).to_csv(relabeled / "manifest.csv")
    first, second = train(data=stream[:2]), train(data=[stream[0], relabeled], store=tmp_path / "store")
    assert_bitwise_equal(load_weights(first.directory), load_weights(second.directory))


def test_fusion_is_the_mean_of_the_trained_and_the_previous_encoder(train):
    first, second, _ = train().stages
    old, trained, fused = load_weights(first), load_weights(second, "unfused"), load_weights(second)
    for name in (name for name in fused if "num_batches" not in name):
        torch.testing.assert_close(fused[name], (old[name] + trained[name]) / 2)
    assert not (train(fusion=0).stages[1] / "unfused.safetensors").exists()


def test_joint_training_has_one_order_independent_stage_with_disjoint_identities(train, stream):
    run = train("joint")
    assert run.stages == train("joint", stream[::-1]).stages
    assert len(load_weights(run.directory, "state")["head.rows"]) == 18


def test_averages_are_unweighted_means_of_columns(train):
    run = train()
    final_results = run.results.query("stage == 3")
    assert final_results.protocol.tolist() == ["general", "same_clothes", "changed_clothes", "general"]
    a, b, changed, c = final_results.mAP
    assert run.summary().mAP[:3].tolist() == pytest.approx([(a + b + c) / 3, changed, (a + b + c + changed) / 4])


def test_non_finite_loss_raises_with_its_term_and_step(train, tmp_path):
    class NonFiniteMethod(score.Method):
        def losses(self, batch):
            return super().losses(batch) | {"mistake": batch.new[0].unit.sum() / 0}

    with pytest.raises(score.ScoreError, match="term mistake is not finite at stage 1, epoch 1, step 1"):
        train(NonFiniteMethod, store=tmp_path)
    assert not (tmp_path / "stages").exists()


@pytest.fixture
def second_stage(train):
    """SCORE at the start of stage 2 on a synthetic domain, and a batch."""
    settings = {"height": 48, "width": 24, "device": "cpu"}
    run = train("score", ["synthetic-market", "synthetic-office"], **settings)
    eager_runtime = Runtime(torch.device("cpu"), torch.float32, channels_last=False, use_fast_path=False)
    plan = replace(run.evaluator.plan, runtime=eager_runtime)
    method = Score()
    rng = trainer.seed_rng(0)
    stage = begin_planned_stage(plan, plan.stages[1], run.stages[0], method)
    indices = (9 * torch.arange(6)[:, None] + torch.arange(0, 8, 2)).flatten()
    return (
        method,
        stage,
        (stage.labels[indices], indices, stage.camera_labels[indices], augment_batch(stage.images[indices], rng, True)),
    )


def compute_losses_and_gradient(method, stage, batch):
    torch.manual_seed(0)
    step = TrainStep(method, stage)
    terms = torch.stack(list(step.compute_losses(step.forward(*batch)).values()))
    gradients = torch.autograd.grad(terms.sum(), list(stage.encoder.parameters()))
    return terms, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("dtype", "loss_tolerance", "gradient_tolerance"), [(torch.float32, 1e-4, 0.03), (torch.bfloat16, 0.03, 0.2)]
)
def test_optimized_path_matches_eager_float32(
    second_stage, dtype, loss_tolerance, gradient_tolerance, seed, monkeypatch
):
    """Rounding can flip Eq. (6)'s assignment, where Eq. (7)'s gradient jumps, so gradients use one assignment."""
    method, eager_stage, (labels, indices, cameras, _) = second_stage
    batch = labels, indices, cameras, augment_batch(eager_stage.images[indices], trainer.seed_rng(seed), True)
    optimized_stage = copy.deepcopy(eager_stage)
    optimized_stage.runtime = Runtime(torch.device("cpu"), dtype)
    optimized_stage.encoder.configure_device(optimized_stage.runtime.device, dtype, optimized_stage.runtime.layout)
    expected_terms, expected_gradient = compute_losses_and_gradient(method, eager_stage, batch)
    terms, _ = compute_losses_and_gradient(method, optimized_stage, batch)
    assert len(terms) == 6
    torch.testing.assert_close(terms, expected_terms, rtol=loss_tolerance, atol=loss_tolerance / 10)

    match = method.match_prototypes(TrainStep(method, eager_stage).forward(*batch))
    monkeypatch.setattr("score.losses.best_match", lambda *_: (match.best, match.correct))
    _, gradient = compute_losses_and_gradient(method, optimized_stage, batch)
    assert (gradient - expected_gradient).norm() / expected_gradient.norm() < gradient_tolerance


def test_forward_pass_and_losses_trace_as_one_graph_without_host_reads(second_stage):
    method, stage, batch = second_stage
    graphs, step = [], TrainStep(method, stage)

    def run_forward_and_losses(*inputs):
        encoded_batch = step.forward(*inputs)
        terms = step.compute_losses(encoded_batch)
        with torch.no_grad():
            method.after_step(encoded_batch)
        return terms

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    traced = torch.compile(run_forward_and_losses, fullgraph=True, backend=record_graph)
    assert np.isfinite([term.item() for term in traced(*batch).values()]).all()
    assert len(graphs) == 1
    assert not {"item", "tolist", "nonzero"} & {str(node.target) for node in graphs[0].graph.nodes}
