# Every target does its own set-up in .venv. PYTHON chooses the interpreter to make it with.
BIN := .venv/bin

.PHONY: demo test lint figures setup

demo: setup
	$(BIN)/python -m mysteryshop demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

figures: setup
	$(BIN)/python benchmarks/figures.py

setup:
	@sh scripts/setup.sh
