"""`load`: a saved Fit, or saved GroupFits."""

from typing import Any

from downslope.output import PathOrFile
from downslope.results.fit import Fit
from downslope.results.storage import schema
from downslope.results.storage.files import fitted_in, naming_damage, read_fields


def load(path: PathOrFile) -> Any:
    """Open the Fit or GroupFits that `save` wrote, from a path or an open file. Nothing in the file is ever run."""
    header, text = read_fields(path)
    with naming_damage(path):
        if header.format == schema.FORMAT:
            return Fit(fitted_in(header, text))
        from downslope.results.groups.fits import GroupFits
        from downslope.results.storage.groups import grouped_in

        return GroupFits(grouped_in(header, text))
