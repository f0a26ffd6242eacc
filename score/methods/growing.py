"""The base class of methods whose classifier spans the identities of all stages so far."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from score.io.tensors import get_sub_state_dict
from score.losses import triplet
from score.methods.base import Batch, LossTerms, Method, Stage
from score.model import Features, Head, fuse


class Growing(Method):
    """A method whose classifier keeps its old classes, and gains one per new identity, initialized to the class mean.

    Attributes:
        known: The number of old classes. A label's class index is `label + known`.
        previous_class_counts: The number of classes of each previous stage.
        sizes: The number of classes of each stage including this one, [stages].
    """

    sizes: Tensor

    def begin(self, stage: Stage) -> None:
        """Append this stage's classes to the previous classifier."""
        old_head_state = get_sub_state_dict(stage.previous, "head")
        self.previous_class_counts: list[int] = stage.previous["sizes"].tolist() if old_head_state else []
        self.known = sum(self.previous_class_counts)
        self.register_buffer("sizes", torch.tensor([*self.previous_class_counts, stage.people]))
        new_weights = normalize(stage.means(stage.first_features))
        if old_head_state:
            self.head = Head(torch.cat([old_head_state["rows"], new_weights]))
            self.head.neck.load_state_dict(get_sub_state_dict(old_head_state, "neck"))
        else:
            self.head = Head(new_weights)

    def losses(self, batch: Batch) -> LossTerms:
        """Return the cross-entropy and the triplet loss as separate terms."""
        terms, _ = self.compute_identity_losses(batch.new, batch.labels)
        return terms

    def base_loss(self, batch: Batch) -> Tensor:
        """Return the sum of the cross-entropy and the triplet loss."""
        terms, _ = self.compute_identity_losses(batch.new, batch.labels)
        return torch.stack(list(terms.values())).sum()

    def compute_identity_losses(self, views: tuple[Features, ...], labels: Tensor) -> tuple[LossTerms, Tensor]:
        """Compute the classification loss and the metric loss.

        Args:
            views: The features of each view of B images.
            labels: The stage's identity labels, without the offset `known`, [B].

        Returns:
            The terms `identity` and `triplet`, each summed over the views, and the first view's logits, [B, classes].
        """
        logits_per_view = [self.compute_logits(view) for view in views]
        classification = torch.stack([self.classification_loss(logits, labels) for logits in logits_per_view]).sum()
        metric = torch.stack([self.metric_loss(view, labels) for view in views]).sum()
        return {"identity": classification, "triplet": metric}, logits_per_view[0]

    def compute_logits(self, view: Features) -> Tensor:
        """Return the logits of one view over all classes so far, [B, classes]."""
        return self.head(view.unit)

    def classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy of `logits` [B, classes] with the stage's `labels` [B]."""
        return cross_entropy(logits, labels + self.known)

    def metric_loss(self, view: Features, labels: Tensor) -> Tensor:
        """Return the triplet loss of one view with `labels` [B]."""
        return triplet(view.unit, labels)

    def get_fusion_coefficient(self) -> float:
        """Return the previous model's coefficient in this stage's fusion."""
        return self.fusion

    def end(self, stage: Stage) -> None:
        """Fuse the neck and the old classes' weights like the encoder. The new classes' weights are unchanged."""
        old_state = get_sub_state_dict(stage.previous, "head")
        if old_state:
            new_state = self.head.state_dict()
            old_state["rows"] = torch.cat([old_state["rows"], new_state["rows"][self.known :]])
            self.head.load_state_dict(fuse(new_state, old_state, self.get_fusion_coefficient()))
