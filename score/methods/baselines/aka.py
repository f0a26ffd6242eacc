"""AKA (Pu et al., CVPR 2021): LwF, plus a graph of learned vertices that enhances each batch's features."""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize, softplus

from score.config import setting
from score.io.tensors import get_sub_state_dict
from score.losses import mine_hard_examples, pairwise_euclidean_distance
from score.methods.base import Batch, LossTerms, Stage
from score.methods.baselines.lwf import LwF
from score.model import Features
from score.optimizers import ParamGroup


class KnowledgeGraph(nn.Module):
    """A graph convolution over the batch's features and a set of learned vertices."""

    def __init__(self, dim: int, num_vertices: int) -> None:
        super().__init__()
        self.vertices = nn.Parameter(torch.rand(num_vertices, dim))
        self.edge = nn.Parameter(nn.init.trunc_normal_(torch.empty(dim)))
        self.edge_bias = nn.Parameter(torch.tensor(0.1))
        self.weight = nn.Parameter(nn.init.trunc_normal_(torch.empty(dim, dim)))
        self.bias = nn.Parameter(torch.zeros(dim))

    def compute_edges(self, nodes: Tensor) -> Tensor:
        """Return the edge weights [n, n] between `nodes` [n, d], with ones on the diagonal."""
        scores = nodes @ self.edge
        diagonal = torch.eye(len(nodes), dtype=torch.bool, device=nodes.device)
        return (scores[:, None] - scores + self.edge_bias).sigmoid().masked_fill(diagonal, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Return the residual [B, d] that the graph adds to `features` [B, d]."""
        vertex_edges = (-pairwise_euclidean_distance(features, self.vertices).square() / 4).softmax(0)
        # Only the batch's rows of the adjacency matrix are needed: [B, B + vertices].
        adjacency = torch.cat([self.compute_edges(features), vertex_edges], dim=1)
        adjacency = normalize(adjacency + torch.eye(*adjacency.shape, device=adjacency.device), p=1)
        nodes = dropout(torch.cat([features, self.vertices]), 0.6, self.training)
        return (adjacency @ nodes @ self.weight + self.bias).tanh()


def plasticity_loss(features: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Compute a batch-hard triplet loss on the softplus of the distances.

    Args:
        features: The enhanced features, [B, d].
        labels: Identity labels, [B].
        margin: The triplet margin.

    Returns:
        The scalar loss.
    """
    distances = pairwise_euclidean_distance(features, features)
    positive_distances, negative_distances = mine_hard_examples(distances, labels[:, None] == labels)
    return (softplus(positive_distances) - softplus(negative_distances) + margin).relu().mean()


class AKA(LwF):
    """Replaces LwF's triplet loss with one on graph-enhanced features, and penalizes the drift of the vertices.

    Attributes:
        graph: The knowledge graph, which continues from the previous stage's.
        old_vertices: The previous stage's L2-normalized vertices, [`vertices`, d].
    """

    vertices: int = setting(64, "The knowledge graph has this many vertices.", low=1, high=4096)
    stability: float = setting(0.0005, "The drift of the graph's vertices is penalized with this weight.", later=True)

    static = True

    old_vertices: Tensor

    def begin(self, stage: Stage) -> None:
        """Create the graph, and load the previous stage's."""
        super().begin(stage)
        self.graph = KnowledgeGraph(stage.encoder.dim, self.vertices)
        if stage.previous:
            self.graph.load_state_dict(get_sub_state_dict(stage.previous, "graph"))
            self.register_buffer("old_vertices", normalize(stage.previous["graph.vertices"]), persistent=False)

    def parameter_groups(self) -> list[ParamGroup]:
        """Give the graph its own learning rate decay."""
        graph_group = {"params": self.graph.parameters(), "decays": dict.fromkeys((50, 100, 150, 200), 0.5)}
        return [{"params": self.head.parameters()}, graph_group]

    def metric_loss(self, view: Features, labels: Tensor) -> Tensor:
        """Return the plasticity loss of the graph-enhanced features."""
        features = self.get_metric_features(view)
        return plasticity_loss(features + self.graph(features.detach()), labels, self.margin)

    def compute_task_losses(self, batch: Batch) -> tuple[LossTerms, Tensor]:
        """Report the metric loss under the name `plasticity`."""
        terms, logits = super().compute_task_losses(batch)
        return {"identity": terms["identity"], "plasticity": terms["triplet"]}, logits

    def compute_anti_forgetting_losses(self, batch: Batch, logits: Tensor) -> LossTerms:
        """Add the mean squared drift of the normalized vertices to LwF's distillation."""
        drift = normalize(self.graph.vertices) - self.old_vertices
        terms = super().compute_anti_forgetting_losses(batch, logits)
        terms["stability"] = self.stability * drift.square().sum(1).mean()
        return terms
