# `make demo` and `make test` each set up .venv by themselves.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint

demo: .venv/.core
	$(BIN)/wbdetr shapes --output_dir $(DEMO)/data
	$(BIN)/wbdetr --cfg quick --data $(DEMO)/data --max_minutes 1.5 --output_dir $(DEMO)/run
	$(BIN)/wbdetr --eval --resume $(DEMO)/run/checkpoint.pth --output_dir $(DEMO)/scores
	$(BIN)/wbdetr predict --weights $(DEMO)/run/best.pth --output_dir $(DEMO)/pictures $(DEMO)/data/val2017/0000*.jpg

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal

# mypy finds the package through a link, because the checkout's folder may have any name.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy_cache/link && ln -sfn "$(CURDIR)" .mypy_cache/link/wbdetr
	cd .mypy_cache/link && "$(CURDIR)/$(BIN)/mypy" --config-file wbdetr/pyproject.toml -p wbdetr

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.core
