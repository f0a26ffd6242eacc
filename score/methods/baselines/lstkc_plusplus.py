"""LSTKC++ (Xu et al., TPAMI 2025): LSTKC with a short-term and a long-term teacher."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from score.config import setting
from score.embedder import Embedder
from score.io.tensors import StateDict, get_sub_state_dict
from score.losses import MASKED_LOGIT, pairwise_cosine_similarity, soft_triplet_loss
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.base import rowwise_kl_divergence
from score.methods.baselines.lstkc import LSTKC
from score.metrics import score_rankings
from score.model import Encoder, Features, Head, fuse
from score.protocols import GroundTruth

TEACHER_NAMES = ("short_term", "long_term")
LONG_TERM_WEIGHTS = tuple(tenths / 10 for tenths in range(11))


def rectify_affinities(affinities: Tensor, labels: Tensor) -> Tensor:
    """Build the distillation target: for each pair, the mean affinity of the teachers that rank it correctly.

    If no teacher does, a positive pair gets the row's largest negative affinity, and a negative pair the row's
    smallest positive affinity, over all teachers.

    Args:
        affinities: Each teacher's row-wise softmax of cosine similarities, [teachers, B, B].
        labels: Identity labels, [B].

    Returns:
        Target affinities whose rows sum to 1, [B, B].
    """
    positive_mask = labels[:, None] == labels
    diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    max_negative = affinities.masked_fill(positive_mask, 0).amax(2, keepdim=True)
    min_positive = affinities.masked_fill(~positive_mask | diagonal, 1).amin(2, keepdim=True)
    correct = diagonal | torch.where(positive_mask, affinities > max_negative, affinities <= min_positive)
    correct_mean = (affinities * correct).sum(0) / correct.sum(0).clamp(min=1)
    threshold = torch.where(positive_mask, max_negative.amax(0), min_positive.amin(0))
    return normalize(torch.where(correct.any(0), correct_mean, threshold), p=1)


def compute_neighbor_agreement(new: Tensor, old: Tensor) -> float:
    """Compute the mean probability that two encoders select the same neighbor of an image.

    Each selects by a softmax of 400 times the cosine similarity, over all other images.

    Args:
        new: The trained encoder's L2-normalized features of the training set, [n, d].
        old: The merged teacher's L2-normalized features of the same images, [n, d].

    Returns:
        The trained encoder's fusion coefficient, in [0, 1].
    """
    total = new.new_zeros(())
    for start in range(0, len(new), 1024):
        logits = torch.stack([400 * features[start : start + 1024] @ features.T for features in (new, old)])
        logits.diagonal(start, 1, 2).fill_(MASKED_LOGIT)
        total += logits.softmax(2).prod(0).sum()
    return min(1.0, float(total) / len(new))


def compute_training_map(features: Tensor, labels: Tensor, cameras: np.ndarray | None) -> float:
    """Compute the mAP of the training set as both query and gallery, ranked by Euclidean distance.

    Args:
        features: Pooled features, [n, d].
        labels: Identity labels, [n].
        cameras: Camera labels, [n]. If None, or if no identity has two cameras, each image counts as its own camera.

    Returns:
        The mAP in percent.
    """
    table = {"person": labels, "camera": cameras}
    ground_truth = None if cameras is None else GroundTruth(table, table)
    if ground_truth is None or not ground_truth.has_valid_query("general"):
        table["camera"] = np.arange(len(labels))
        ground_truth = GroundTruth(table, table)
    features = features - features.mean(0)  # preserves the distances, and reduces their rounding error
    offsets = features.square().sum(1) / 2

    def compute_similarities(query_indices: slice) -> np.ndarray:
        return (features[query_indices] @ features.T - offsets).cpu().numpy()

    return score_rankings(compute_similarities, ground_truth, ["general"])["general"].mAP


def search_long_term_weight(stage: Stage, short_term: StateDict, long_term: StateDict) -> float:
    """Find the interpolation of the two teachers that has the highest mAP on the stage's training set.

    Args:
        stage: The current stage. Its encoder is not modified.
        short_term: The short-term teacher's encoder state dict.
        long_term: The long-term teacher's encoder state dict.

    Returns:
        The long-term teacher's coefficient: the smallest of `LONG_TERM_WEIGHTS` with the highest mAP.
    """
    encoder = stage.encoder.rebuild()

    def evaluate_weight(weight: float) -> float:
        embedder = Embedder(encoder.load_weights(fuse(short_term, long_term, weight)), stage.runtime, stage.compile)
        return compute_training_map(embedder.embed_pooled(stage.images), stage.labels, stage.cameras)

    return max(LONG_TERM_WEIGHTS, key=evaluate_weight)


def fuse_heads(first: StateDict, second: StateDict, weight: float) -> StateDict:
    """Interpolate two classification heads in the neck and in the classes that both have.

    Args:
        first: A `Head` state dict, whose `rows` are [classes, d].
        second: A `Head` state dict with any number of classes.
        weight: The coefficient of `second`.

    Returns:
        A state dict with the shapes of `first`. Classes that `second` lacks are unchanged.
    """
    common_classes = second["rows"][: len(first["rows"])]
    remaining_classes = first["rows"][len(second["rows"]) :]
    return fuse(first, second | {"rows": torch.cat([common_classes, remaining_classes])}, weight)


class LSTKCPlusPlus(LSTKC):
    """Distills from two frozen teachers, and fuses the trained model with their best interpolation.

    Attributes:
        short_term: The stage's `encoder` and `head` before fusion. Saved for the next stage.
        long_term: The `encoder` and `head` that they were fused with. Saved from stage 2 on.
    """

    fusion: float | Literal["measured"] = setting(  # type: ignore[assignment]
        "measured",
        "The merged teacher's fusion coefficient is this number or, if measured, 1 minus the neighbor agreement.",
        high=1,
        later=True,
    )
    unit_triplet: bool = setting(False, "The triplet loss uses L2-normalized features instead of pooled features.")

    teacher = False  # the trainer's teacher is the fused encoder, which is neither of these two
    static = True

    def begin(self, stage: Stage) -> None:
        """Create the head, and load the teachers: none in stage 1, one in stage 2, and two afterwards."""
        super().begin(stage)
        # A list does not register modules, so they stay in evaluation mode and out of the optimizer and checkpoints.
        self.teachers: list[Encoder] = []
        for name in TEACHER_NAMES:
            encoder_state = get_sub_state_dict(stage.previous, f"{name}.encoder")
            if encoder_state:
                encoder = stage.encoder.rebuild().load_weights(encoder_state)
                self.teachers.append(encoder.copy_for_inference(stage.runtime.use_fast_path))
        self.teacher_inputs: dict[int, Tensor] = {}

    def inputs(self, images: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Augment uint8 `images` [B, 3, h, w], and copy the first view to the address that a CUDA graph reads."""
        passes = super().inputs(images, rng)
        batch_size = len(images)
        if self.teachers:
            if batch_size not in self.teacher_inputs:
                self.teacher_inputs[batch_size] = torch.empty_like(passes[0][:batch_size])
            self.teacher_inputs[batch_size].copy_(passes[0][:batch_size])
        return passes

    def metric_loss(self, view: Features, labels: Tensor) -> Tensor:
        """Return the soft-margin triplet loss of one `view` with `labels` [B]."""
        return soft_triplet_loss(view.unit if self.unit_triplet else view.pooled, labels)

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Return the weighted KL divergence from the teachers' rectified affinities to the student's."""
        with torch.no_grad():
            images = self.teacher_inputs[len(batch.labels)]
            similarities = torch.stack([pairwise_cosine_similarity(teacher(images).unit) for teacher in self.teachers])
            target = rectify_affinities((similarities / self.temperature).softmax(2), batch.labels)
        log_probs = (pairwise_cosine_similarity(batch.new[0].unit) / self.temperature).log_softmax(1)
        return {"relation": self.distillation * rowwise_kl_divergence(target, log_probs).mean()}

    def merge(self, stage: Stage, new: StateDict, old: StateDict) -> StateDict:
        """Merge the teachers, then fuse the trained model with the result, and keep both for the next stage.

        Args:
            stage: The current stage, whose encoder has the weights `new`.
            new: The trained encoder's state dict.
            old: The encoder's state dict at the start of the stage. Unused.

        Returns:
            The fused encoder's state dict. The head is fused in place.
        """
        encoder_state = get_sub_state_dict(stage.previous, "short_term.encoder")
        head_state = get_sub_state_dict(stage.previous, "short_term.head")
        long_term_state = get_sub_state_dict(stage.previous, "long_term.encoder")
        if long_term_state:
            weight = search_long_term_weight(stage, encoder_state, long_term_state)
            encoder_state = fuse(encoder_state, long_term_state, weight)
            head_state = fuse_heads(get_sub_state_dict(stage.previous, "long_term.head"), head_state, 1 - weight)
        self.short_term = self.build_model(stage, new, self.head.state_dict())
        self.long_term = self.build_model(stage, encoder_state, head_state)
        if self.fusion == "measured":
            embedder = Embedder(self.long_term.encoder, stage.runtime, stage.compile)  # type: ignore[arg-type]
            self.fusion_coefficient = 1 - compute_neighbor_agreement(
                stage.embed(), embedder.embed_unprojected(stage.images)
            )
        else:
            self.fusion_coefficient = self.fusion
        self.head.load_state_dict(fuse_heads(self.head.state_dict(), head_state, self.fusion_coefficient))
        return fuse(new, encoder_state, self.fusion_coefficient)

    def end(self, stage: Stage) -> None:
        """Keep the model of stage 1, which has no `merge`, as the short-term teacher."""
        if not self.known:
            self.short_term = self.build_model(stage, stage.encoder.state_dict(), self.head.state_dict())

    @staticmethod
    def build_model(stage: Stage, encoder_state: StateDict, head_state: StateDict) -> nn.ModuleDict:
        """Copy two state dicts into new modules on the stage's device.

        Args:
            stage: The stage whose encoder defines the architecture.
            encoder_state: An `Encoder` state dict.
            head_state: A `Head` state dict.

        Returns:
            The modules, under the keys `encoder` and `head`.
        """
        head = Head(head_state["rows"])
        head.load_state_dict(head_state)
        return nn.ModuleDict({"encoder": stage.encoder.rebuild().load_weights(encoder_state), "head": head})
