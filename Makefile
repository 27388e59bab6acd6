PYTHON ?= python3
BIN := .venv/bin

# Generated code refuses any grpcio or protobuf older than its generator's, so the generator is
# the oldest release that convserve supports, in an environment of its own.
OLDEST := grpcio-tools==1.68.1 grpcio==1.68.1 protobuf==5.28.1
protoc = .venv-proto/bin/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) convserve_proto/v1/classifier.proto && \
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) convserve_proto/v1/oip.proto
# torch picks the GPU libraries of its own build, so the exporter's are not pinned.
pin = $(BIN)/uv pip compile --no-header --no-annotate --python-version 3.11 \
	--python-platform x86_64-manylinux_2_28 --constraints .venv/torch.txt pyproject.toml
wheels = MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet --python-version 3.11 \
	--only-binary :all: > /dev/null --python-platform

.PHONY: demo test test-standins lint benchmark interfaces soak accuracy proto check-proto check-platforms int8-recipes pins

demo: .venv/installed-cpu,export
	$(BIN)/python examples/demo.py

test: .venv/installed-dev .venv-kserve/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-standins: .venv-standins/installed
	$(BIN)/pytest tests/standins/test_provider.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-benchmark .venv-peers/installed
	$(BIN)/python benchmarks/compare.py "$(DATA)" $(OPTIONS)

interfaces soak: .venv/installed-dev
	$(BIN)/python benchmarks/$@.py "$(DATA)" $(OPTIONS)

accuracy: .venv/installed-dev
	$(BIN)/python benchmarks/accuracy.py "$(DATA)" $(OPTIONS)

proto: .venv-proto/installed
	$(call protoc,proto)

check-proto: .venv-proto/installed
	rm -rf .venv-proto/fresh && mkdir .venv-proto/fresh
	$(call protoc,.venv-proto/fresh)
	diff -r -x __init__.py -x __pycache__ -x '*.proto' .venv-proto/fresh/convserve_proto/v1 proto/convserve_proto/v1
	PYTHONPATH=client:models:proto .venv-proto/bin/python -c 'import convserve, convserve_proto.v1.oip_pb2; convserve.Client().close()'

# Everything has to come as a wheel, but for the resizer on Linux for Arm.
check-platforms: .venv/installed-dev
	$(wheels) x86_64-manylinux_2_28 --extra cpu pyproject.toml
	$(wheels) aarch64-apple-darwin --extra cpu pyproject.toml
	$(wheels) aarch64-manylinux_2_28 pyproject.toml
	grep -v ^cykooz-resizer deploy/pins/cpu.txt | $(wheels) aarch64-manylinux_2_36 -
	grep -v ^cykooz-resizer deploy/pins/export.txt | $(wheels) aarch64-manylinux_2_36 -

int8-recipes: .venv/installed-dev
	$(BIN)/python -m convserve_models.export.zoo_recipes "$(DATA)/photos" \
		resnet18 resnet50 vgg16 mobilenet_v2 efficientnet_b0

pins: .venv/installed-dev
	$(BIN)/pip freeze | grep -E '^torch(vision)?==' > .venv/torch.txt
	$(pin) --extra cpu --extra otel > deploy/pins/cpu.txt
	$(pin) --extra cuda --extra otel > deploy/pins/cuda.txt
	$(pin) --extra cpu --extra timm | grep -vE '^(nvidia-|cuda-|triton=)' > deploy/pins/export.txt

.venv/installed-%: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "convserve needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[$*]'
	touch $@

.venv-proto/installed: Makefile
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet $(OLDEST)
	touch $@

# kserve needs an older protobuf than the rest.
.venv-kserve/installed:
	$(PYTHON) -m venv .venv-kserve
	.venv-kserve/bin/pip install --quiet --no-compile kserve
	touch $@

# onnxruntime-gpu can't share a folder with onnxruntime. Of the other two, only headers are used.
.venv-standins/installed: .venv/installed-dev tests/standins/libraries.py tests/standins/nvidia.c
	rm -rf .venv-standins
	$(BIN)/pip install --quiet --no-deps --target .venv-standins \
		$$(grep '^onnxruntime-gpu' deploy/pins/cuda.txt) nvidia-cuda-runtime nvidia-cuda-crt
	$(BIN)/python tests/standins/libraries.py .venv-standins
	touch $@

.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	.venv-peers/bin/pip install --quiet --no-deps openvino==2026.5.1  # Without its telemetry.
	touch $@
