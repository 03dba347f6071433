"""Descent on any differentiable function or PyTorch module, with the same settings as `fit`."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from downslope.descent.black_box import minimise
from downslope.descent.history import History
from downslope.descent.linear_modules import remember_run
from downslope.descent.problem import Problem, one_number
from downslope.descent.settings import Descent
from downslope.descent.tensors import Examples, as_tensor, examples_of, inputs_of, modes_restored, split
from downslope.descent.torch_engines import LinearModule, Tensor, array_of, find_device, torch
from downslope.descent.training import Training
from downslope.errors import DataError, read_signature, require_arguments, require_count, require_number
from downslope.linalg.matrices import Array
from downslope.text import listed

__all__ = ["LinearModule", "Minimum", "minimize", "predict", "train"]

DEFAULT_EPOCHS = 1000


@dataclass(frozen=True)
class Minimum:
    params: dict[str, Any]  # floats, or arrays
    history: History  # its `coef` has all the parameters in a row

    @property
    def loss(self) -> float:
        return float(self.history.loss[self.history.kept_epoch])

    @property
    def converged(self) -> bool:
        return self.history.converged

    @property
    def path(self) -> dict[str, Array] | None:
        """Entry k of each parameter's array is its value after k epochs. None if they were too many to keep."""
        if (path := self.history.coef) is None:
            return None
        shapes = {name: np.shape(value) for name, value in self.params.items()}
        columns = np.split(path, np.cumsum([math.prod(shape) for shape in shapes.values()]), axis=1)
        return {name: own.reshape(len(path), *shape) for (name, shape), own in zip(shapes.items(), columns)}


def minimize(f: Callable[..., Tensor], start: Mapping[str, Any], solver: Descent | None = None) -> Minimum:
    """Minimise `f(**params)` from `start`: `minimize(lambda a: (a - 3) ** 2, {"a": 0.0})`.

    `f` gets float64 tensors and returns one number. With a learning rate the solver's rule runs on `f` as it is
    written; without one, BFGS. A callback's `model` is a dict like `params`.
    """
    settings = _settings(solver, Descent())
    if settings.batch_size is not None:
        raise DataError("minimize has no rows to put in batches. Leave out batch_size, or use train.")
    if settings.start is not None:
        raise DataError("minimize starts from its second argument. Leave out the solver's start.")
    if not (isinstance(start, Mapping) and start):
        raise DataError('minimize needs a starting value for each parameter, as in {"slope": 0.0}.')
    require_arguments(f"f must take the parameters {listed(list(start))} by name", f, **start)
    problem = _Function(f, start, find_device(settings.device))
    history = minimise(problem, None, settings)
    return Minimum(problem.model(), history)


def train(
    module: torch.nn.Module,
    X: Any,
    y: Any,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    optimizer: Any = None,
    solver: Descent | None = None,
    l2: float = 0.0,
    weights: Any = None,
    holdout: float | None = None,
    validation: tuple[Any, ...] | None = None,
    seed: int = 0,
) -> History:
    """Fit the module in place, and return the history.

    Args:
        loss: `loss(predicted, actual)`; by default the mean squared error, summed over targets.
        optimizer: A class of torch.optim or its name, which gets the solver's learning rate; or an optimiser, or a
            function from parameters to one. By default the solver's own rule, or BFGS if it has no rate.
        solver: The rate, its schedule, batches and stopping; by default `Descent(epochs=1000)`. A callback's
            `model` is the module.
        l2: Adds l2 times the sum of the squared parameters, biases excepted.
        weights: One for each row. The loss is then the weighted mean of the rows' losses.
        holdout: The fraction of rows to leave out, and report the loss on.
        validation: Other rows to report the loss on, in place of a hold-out: (X, y) or (X, y, weights).
        seed: For the hold-out, shuffling and dropout.
    """
    settings = _settings(solver, Descent(epochs=DEFAULT_EPOCHS))
    require_number("l2", l2, zero=True)
    require_count("seed", seed, 0)
    loss = loss() if isinstance(loss, type) else loss
    if optimizer is not None and settings.batch_size and not (settings.may_stop_short or settings.callback):
        raise DataError("Mini-batches (batch_size) with an optimizer never settle, so they need epochs or patience.")
    if settings.device is not None:
        module.to(find_device(settings.device))
    with modes_restored(module), torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        read = partial(examples_of, module, squared_loss=loss is None)
        fitted, held = _fitted_and_held(read, (X, y, weights), holdout, validation, seed)
        problem = Training(module, fitted, held, loss, settings, l2, seed)
        optimizer = _optimizer(optimizer, problem.parameters, settings)
        if settings.start is not None:
            _start_from(settings.start, problem.layer)
        history = minimise(problem, optimizer, settings)
    if problem.has_path:
        remember_run(problem.layer, history)
    return history


def predict(module: torch.nn.Module, X: Any) -> Any:
    """The module's output, in evaluation mode and without gradients: a tensor for a tensor, else an array.

    One output a row comes as a vector.
    """
    with modes_restored(module), torch.no_grad():
        output = module.eval()(inputs_of(module, X))
    output = output[:, 0] if output.shape[1:] == (1,) else output
    return output if isinstance(X, Tensor) else array_of(output)


def _settings(solver: Any, default: Descent) -> Descent:
    if not (solver is None or isinstance(solver, Descent)):
        raise DataError(f"solver must be a Descent(...); got {solver!r}.")
    return solver or default


def _fitted_and_held(
    read: Callable[..., Examples], data: tuple[Any, ...], holdout: float | None, validation: Any, seed: int
) -> tuple[Examples, Examples | None]:
    if validation is None:
        return (read(*data), None) if holdout is None else split(read(*data), holdout, seed)
    if holdout is not None:
        raise DataError("holdout and validation both say which rows to report the loss on. Give only one.")
    if not (isinstance(validation, tuple | list) and len(validation) in (2, 3)):
        raise DataError("validation must be (X, y) or (X, y, weights).")
    fitted = read(*data)
    try:
        return fitted, read(*validation)
    except DataError as error:
        raise DataError(f"In validation: {error}") from error


def _optimizer(given: Any, parameters: list[Tensor], settings: Descent) -> Any:
    """None where the settings' own rule applies."""
    if given is None:
        return None
    if settings.optimizer != "sgd":
        raise DataError("Both train and its solver name an optimizer. Give only one.")
    make = _optimizer_named(given) if isinstance(given, str) else given
    options = {
        name: value for name, value in (("lr", settings.learning_rate), ("momentum", settings.momentum)) if value
    }
    is_class = isinstance(getattr(make, "func", make), type)  # or a partial of one
    if options and (not is_class or options.keys() & getattr(make, "keywords", {}).keys()):
        raise DataError(
            "The optimizer has its own rate, so the solver's learning_rate would be ignored. Give only one, or give "
            "the optimizer's class or name."
        )
    if settings.momentum and "momentum" not in read_signature(make).parameters:
        raise DataError("This optimizer takes no momentum. Leave that out.")
    optimizer = make(parameters, **options) if callable(make) else make
    if not hasattr(optimizer, "param_groups"):
        raise DataError(f"optimizer must be one from torch.optim, its class or its name; got {given!r}.")
    if {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}.isdisjoint(
        map(id, parameters)
    ):
        raise DataError("The optimizer holds none of this module's parameters. Build it on module.parameters().")
    return optimizer


def _optimizer_named(name: str) -> type:
    classes = {
        key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type) and key != "Optimizer"
    }
    if name.lower() not in classes:
        raise DataError(f"There is no optimizer {name!r}. PyTorch has {listed(sorted(classes), len(classes))}.")
    return classes[name.lower()]


@torch.no_grad()
def _start_from(start: Any, layer: Any) -> None:
    if layer is None:
        raise DataError("start is a line, and this module is not one. Leave out start: train goes on from its weights.")
    coef, intercept = np.atleast_2d(start.coef), np.atleast_1d(start.intercept)
    if coef.shape != layer.weight.shape or (layer.bias is None and intercept.any()):
        raise DataError(f"start must be a Model of this module's shape, with no more than its parameters: {layer}.")
    layer.weight.copy_(torch.from_numpy(coef))
    if layer.bias is not None:
        layer.bias.copy_(torch.from_numpy(intercept))


def _value_of(f: Callable[..., Tensor], values: dict[str, Tensor]) -> Tensor:
    try:
        return one_number(f(**values), "f")
    except RuntimeError as error:
        if "numpy()" not in str(error):
            raise
        # PyTorch's own advice, to detach the tensor, would lose the gradient.
        raise DataError("f passes a parameter to NumPy. Use PyTorch's functions, such as torch.exp.") from error


class _Function(Problem):
    is_one_batch = has_path = True

    def __init__(self, f: Callable[..., Tensor], start: Mapping[str, Any], device: torch.device) -> None:
        values = {name: as_tensor(value, name).to(device).to(torch.float64, copy=True) for name, value in start.items()}
        self.parameters = self.state = [value.requires_grad_() for value in values.values()]
        self._values, self._loss = values, partial(_value_of, f, values)

    def batches(self) -> Iterator[Callable[[], Tensor]]:
        yield self._loss

    def shares(self) -> Iterator[Tensor]:
        yield self._loss()

    def measure(self) -> float:
        return self._loss().item()

    def model(self) -> dict[str, Any]:
        return {
            name: value.numpy(force=True).copy() if value.ndim else value.item() for name, value in self._values.items()
        }
