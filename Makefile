# Every target does its own set-up in .venv. PYTHON chooses the interpreter to make it with.
BIN := .venv/bin

.PHONY: demo test test-extras lint figures setup

demo: setup
	$(BIN)/python -m mysteryshop demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The tests that need a model library. torchvision fixes its own build of PyTorch, so they have their own environment.
test-extras: setup
	$(BIN)/python -m venv .venv-extras
	.venv-extras/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[test-extras]'
	OMP_NUM_THREADS=1 .venv-extras/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		$$(grep -rl --include='test_*.py' importorskip tests/data tests/models tests/orders tests/training tests/verdicts)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

figures: setup
	$(BIN)/python benchmarks/figures.py

setup:
	@sh scripts/setup.sh
