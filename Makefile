# Each target makes its own virtual environment, with the extra of the same name.
PYTHON ?= python3
DEMO := build/demo
MODELS := $(addprefix $(DEMO)/,simple branched slim)

# Python compiles and caches the few modules that are used, which is minutes faster than having pip compile them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python models/train.py $(DEMO)
	@set -e; for model in $(MODELS); do \
	  for command in "export $$model.pt" "fold $$model.onnx" \
	      "verify $$model.onnx $$model.folded.onnx" "bench $$model.onnx $$model.folded.onnx" \
	      "quantize $$model.onnx --data $(DEMO)/train.npz --samples 500"; do \
	    printf '\n$$ bnfold %s\n' "$$command"; .venv-demo/bin/bnfold $$command; \
	  done; \
	done; echo
	.venv-demo/bin/python models/accuracy.py $(foreach model,$(MODELS),$(addprefix $(model),.onnx .folded.onnx .int8.onnx))

# With several threads in each worker, torch's tests take up to ten times as long.
test: .venv-test/installed
	OMP_NUM_THREADS=1 .venv-test/bin/pytest -n auto --maxprocesses 4 --dist worksteal -q

lint: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy

benchmark: .venv-benchmark/installed
	.venv-benchmark/bin/python -m benchmarks
	.venv-benchmark/bin/python -m benchmarks.int8 --json build/int8.json
	.venv-benchmark/bin/python -m benchmarks.chart build/int8.json build/benchmark.png
	for name in commands scale kernels quantizing recalibration costs portability; do .venv-benchmark/bin/python -m benchmarks.$$name || exit; done

# The pip that comes with Python takes a minute longer to resolve these than a current one.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps .venv-$*
	.venv-$*/bin/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
