# make reproduce [PROFILE=paper]   write every table and figure to figures/PROFILE
# make score-row [PROFILE=paper]   print the Table 1 rows of score and score-released
# make test                        run ruff, mypy, import-linter, the tests and the notebooks
# make certify                     after an edit to score/, keep the cache keys of results that are bitwise equal
# make lab                         start JupyterLab
# make notebooks                   refresh the outputs that are committed in notebooks/
# make docs                        regenerate the docs' tables from their data files
# make constraints                 update constraints.txt to the newest versions
PROFILE ?= demo
PIPELINE := $(if $(filter demo,$(PROFILE)),,pipelines/$(PROFILE)/)dvc.yaml
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)

# Use the conda environment of environment.yml if it is active. Otherwise create .venv.
ifeq ($(notdir $(CONDA_PREFIX)),score-reid)
BIN := $(CONDA_PREFIX)/bin
else
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
endif
export PATH := $(BIN):$(PATH)

.PHONY: reproduce score-row test certify lab notebooks docs constraints install
.NOTPARALLEL:

# With --single-item, DVC runs the stages in the order of the file, which is that of params.yaml.
reproduce: install
	@test -e .git || "$(BIN)/dvc" config --local core.no_scm true
	"$(BIN)/python" -m score.study.pipeline configure $(PROFILE)
	"$(BIN)/dvc" repro --single-item $(PIPELINE)

score-row: install
	"$(BIN)/python" -m score.study.pipeline notebook $(PROFILE) 03_first_table score,score-released
	@cat figures/$(PROFILE)/table_01_score.md

test: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n 2 --dist loadfile --no-loadscope-reorder

certify: install
	"$(BIN)/python" -m certify

lab: install
	"$(BIN)/jupyter" lab --ServerApp.root_dir=. --FileContentsManager.preferred_dir=notebooks \
		--MappingKernelManager.transport_encryption=auto

notebooks: install
	"$(BIN)/python" -m score.study.pipeline publish demo

docs: install
	"$(BIN)/python" -m benchmarks.docs

# Each torch wheel pins its own CUDA libraries. They are omitted, so that any wheel of this version can be installed.
constraints: install
	"$(BIN)/python" -m pip install --quiet uv
	mkdir -p build
	"$(BIN)/uv" pip compile pyproject.toml --extra dev --universal --python-version $(VERSION) --upgrade --quiet \
		--no-header --no-annotate --output-file build/constraints.txt
	grep -Ev '^(nvidia-|cuda-|triton)' build/constraints.txt > constraints.txt

# Git runs the filter of .gitattributes only if the clone's own configuration defines it.
install: $(INSTALLED)
	@test ! -e .git || test "$$(git config filter.notebook-images.required)" = true || { \
		git config filter.notebook-images.clean 'python3 -I score/io/notebook_images.py %f' && \
		git config filter.notebook-images.smudge cat && git config filter.notebook-images.required true; }

RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 is needed: make PYTHON=path/to/python3.14")'
.venv/installed: pyproject.toml constraints.txt
	@.venv/bin/python $(RECENT) 2>/dev/null && test -e .venv/bin/pip || { $(PYTHON) $(RECENT) && $(PYTHON) -m venv --clear .venv; }
	.venv/bin/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
