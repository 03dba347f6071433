"""Linear regression that is fast, right and informative: exactly or by gradient descent."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from downslope.errors import ConvergenceError, DataError, DivergenceError, DownslopeError, FormulaError
from downslope.shutdown import install_shutdown_hook as _install_shutdown_hook
from downslope.tables.forking import install_fork_hooks as _install_fork_hooks

if TYPE_CHECKING:
    from downslope import plot
    from downslope.descent.history import History
    from downslope.descent.settings import Descent
    from downslope.fitting import cross_validate, fit, path
    from downslope.groups import fit_by, rolling
    from downslope.inference.scores import Scores
    from downslope.linalg.losses import Huber, Quantile
    from downslope.linalg.penalty import Scaled
    from downslope.plot.explorer import explore
    from downslope.plot.page import report
    from downslope.results.comparison import anova
    from downslope.results.fit import Fit
    from downslope.results.groups.fits import GroupFits
    from downslope.results.loading import load
    from downslope.results.model import Model
    from downslope.results.model_table import table
    from downslope.tables.source import read

__version__ = "0.1.0"
__all__ = [
    "ConvergenceError",
    "DataError",
    "Descent",
    "DivergenceError",
    "DownslopeError",
    "Fit",
    "FormulaError",
    "GroupFits",
    "History",
    "Huber",
    "Model",
    "Quantile",
    "Scaled",
    "Scores",
    "anova",
    "cross_validate",
    "explore",
    "fit",
    "fit_by",
    "load",
    "path",
    "plot",
    "read",
    "report",
    "rolling",
    "table",
]

# Each name is imported on first use, so that `import downslope` loads no numerical library.
_HOMES = {
    "Descent": "descent.settings",
    "Fit": "results.fit",
    "History": "descent.history",
    "Huber": "linalg.losses",
    "Quantile": "linalg.losses",
    "Model": "results.model",
    "Scaled": "linalg.penalty",
    "Scores": "inference.scores",
    "anova": "results.comparison",
    "cross_validate": "fitting",
    "explore": "plot.explorer",
    "fit": "fitting",
    "load": "results.loading",
    "GroupFits": "results.groups.fits",
    "fit_by": "groups",
    "rolling": "groups",
    "path": "fitting",
    "read": "tables.source",
    "report": "plot.page",
    "table": "results.model_table",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("downslope.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'downslope' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"downslope.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


_install_fork_hooks()
_install_shutdown_hook()
