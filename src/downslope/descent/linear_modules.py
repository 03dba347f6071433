"""Modules that are a line, and so can start from a Model and be drawn. PyTorch is imported only if there is one."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from downslope.descent.history import History
from downslope.linalg.matrices import Array

# Apart from the modules, so that a saved one needs nothing of ours to load.
_LAST_RUNS: WeakKeyDictionary[Any, History] = WeakKeyDictionary()


def linear_layer(module: Any) -> Any:
    """The one torch.nn.Linear whose output is the module's, or None."""
    from downslope.descent.tensors import modes_restored
    from downslope.descent.torch_engines import torch

    layers = [part for part in module.modules() if isinstance(part, torch.nn.Linear)]
    if len(layers) != 1 or len(list(module.parameters())) != len(own := dict(layers[0].named_parameters())):
        return None
    if module is layers[0] and type(module).forward is torch.nn.Linear.forward and "weight" in own:
        return module
    layer, generator = layers[0], torch.Generator().manual_seed(0)
    # With the layer's present weights, zeros perhaps, an activation after it could pass unseen.
    trial = {name: torch.randn(value.shape, generator=generator).to(value) for name, value in module.named_parameters()}
    x = (torch.randn((64, layer.in_features), generator=generator) * torch.logspace(-1, 1, 64)[:, None]).to(
        layer.weight
    )
    try:
        with modes_restored(module), torch.no_grad():
            output = torch.func.functional_call(module.eval(), trial, (x,))
            expected = torch.nn.functional.linear(x, *trial.values())
            return layer if torch.equal(output.reshape(expected.shape), expected) else None
    except RuntimeError, TypeError, AttributeError, IndexError, ValueError:  # it takes or gives something else
        return None


def line_of(layer: Any) -> tuple[Array, Array]:
    """Coefficients, a row for each target, and intercepts."""
    coef = layer.weight.detach().cpu().double().numpy()
    return coef, np.zeros(len(coef)) if layer.bias is None else layer.bias.detach().cpu().double().numpy()


def remember_run(layer: Any, history: History) -> None:
    _LAST_RUNS[layer] = history


def last_run(layer: Any) -> History | None:
    """The run of `train` that left the layer where it is."""
    history = _LAST_RUNS.get(layer)
    if history is None or history.coef is None or history.intercept is None:
        return None
    kept = history.coef[history.kept_epoch], history.intercept[history.kept_epoch]
    is_current = all(np.array_equal(np.ravel(then), np.ravel(now)) for then, now in zip(kept, line_of(layer)))
    return history if is_current else None
