# Every target sets up what it needs, in .venv* folders here. See tools/make-env.sh.

ifeq ($(shell uname -sm),Linux x86_64)
  MXNET := cu112
  # With a driver present, CUDA's own libraries are installed too, so that a real card can work.
  CUDA := $(if $(shell command -v nvidia-smi),cuda11)
else
  MXNET := cpu
endif

comma := ,
BUILD := pyproject.toml setup.py tools/make-env.sh $(wildcard diag/*/native/* diag/*/*/native/*)
RUN := tools/in-env.sh .venv
# The other environments get a copy of diag, as a user's would, so they follow every source file.
SOURCE := $(BUILD) $(shell find diag -name '*.py' -o -name '*.html')
OTHERS := .venv-tensorflow/ready .venv-paddle/ready

.PHONY: demo test lab lint reports notebooks data bench check-environment

demo: .venv/ready
	@mkdir -p reports
	$(RUN) diag report notebooks/5-wait-to-read.ipynb --execute -o reports/5-wait-to-read.html

test: .venv/ready .venv-cpu/ready $(OTHERS)
	$(RUN) pytest -n 2 --dist loadfile $(ARGS)

lab: .venv/ready
	$(RUN) jupyter lab notebooks $(ARGS)

lint: .venv/ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) clang-format --dry-run --Werror $(filter %.c %.cc %.h,$(BUILD))

reports: .venv/ready
	$(RUN) diag report notebooks --execute -o reports

# Runs the notebooks, and keeps their outputs in them.
notebooks: .venv/ready
	$(RUN) python tools/run_notebooks.py notebooks/*.ipynb

data: .venv/ready $(OTHERS)
	$(RUN) python data/record.py .venv-tensorflow/bin/python .venv-paddle/bin/python

bench: .venv/ready
	$(RUN) python benchmarks/overhead.py $(ARGS)

# Builds environment.yml, and imports MXNet against its real CUDA libraries.
check-environment:
	micromamba create -y -p ./.venv-conda -f environment.yml
	micromamba run -p ./.venv-conda python tools/check_real_libraries.py

.venv/ready: $(BUILD)
	tools/make-env.sh .venv 3.11,3.10 -e ".[$(MXNET)$(if $(CUDA),$(comma)$(CUDA)),lab,test,lint,bench]"

.venv-cpu/ready: $(SOURCE)
	tools/make-env.sh .venv-cpu 3.10,3.11 ".[cpu]" pytest hypothesis ipykernel

.venv-tensorflow/ready: $(SOURCE)
	tools/make-env.sh .venv-tensorflow 3.11,3.12 . tensorflow-cpu coverage

.venv-paddle/ready: $(SOURCE)
	tools/make-env.sh .venv-paddle 3.12,3.11 . paddlepaddle setuptools
