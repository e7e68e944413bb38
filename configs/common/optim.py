import torch
from detectron2.config import LazyCall as L
from detectron2.solver.build import get_default_optimizer_params

from undersea.engine import Muon
from undersea.engine.optimizer_adapter import adapt_optimizer
from undersea.engine.parameter_groups import deit_groups, layer_decay_groups, matrix_decay_groups


def wrap_optimizer(optimizer_class):
    """Make Detectron2's own script apply ``train.max_gradient_norm``, as ours does."""
    return L(adapt_optimizer)(optimizer_class=optimizer_class, train="${train}")


sgd = L(wrap_optimizer(torch.optim.SGD))(
    # The trainer adds the model. Weight decay applies to norms and biases too.
    params=L(get_default_optimizer_params)(),
    lr="${scaled_rate:0.0025,2,1}",
    momentum=0.9,
    weight_decay=1e-4,
    fused=True,
)

adamw = L(wrap_optimizer(torch.optim.AdamW))(
    params=L(deit_groups)(),
    lr="${scaled_rate:1e-4,2,0.5}",
    weight_decay=0.05,
    fused=True,
)

muon = L(wrap_optimizer(Muon))(
    params=L(matrix_decay_groups)(), lr=2e-3, weight_decay=0.05, betas=[0.9, 0.99]
)


def use_layer_decay(optimizer, decay):
    optimizer.params = L(layer_decay_groups)(base_lr="${..lr}", decay=decay)
