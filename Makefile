PYTHON ?= python3

.PHONY: demo test lint docs bench

demo: .venv-demo/ready
	.venv-demo/bin/downslope fit examples/penguins.csv 'body_mass_g ~ flipper_length_mm + species + sex'

test: .venv/ready
	.venv/bin/pytest -n 2

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The table of options in docs/models.md.
docs: .venv/ready
	.venv/bin/python scripts/options_table.py

# These baselines need an older Python or older libraries. One that cannot be installed is skipped.
BASELINES = $(foreach name,intelex marginaleffects polars-ols adelie,.venv-$(name)/ready)
BASELINE_PYTHON = python3.14
.venv-intelex/ready: PACKAGES = scikit-learn-intelex polars
.venv-marginaleffects/ready: PACKAGES = marginaleffects 'polars<2' 'statsmodels<0.15' 'pandas<3'
.venv-polars-ols/ready: PACKAGES = polars-ols 'polars<2' scipy
.venv-adelie/ready: PACKAGES = adelie
.venv-adelie/ready: BASELINE_PYTHON = python3.12

bench: .venv-bench/ready
	-$(MAKE) --keep-going $(BASELINES)
	.venv-bench/bin/python -m benchmarks --write $(ONLY)

$(BASELINES):
	$(BASELINE_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PACKAGES)
	touch $@

.venv/ready: EXTRAS = [dev]
.venv-bench/ready: EXTRAS = [bench]

%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --editable '.$(EXTRAS)'
	touch $@
