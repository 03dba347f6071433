"""Filling in the HTML templates beside this file."""

from typing import Any

import jinja2


def rendered(template: str, **values: Any) -> str:
    """Values are escaped, unless the template says otherwise."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("downslope.plot", ""), autoescape=True, trim_blocks=True
    )
    return environment.get_template(template).render(**values)
