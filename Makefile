# Every target makes the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest -n 2 --dist loadgroup $(ARGS)
# What needs no compiler, no interpreter, no model and no other process.
QUICK := tests/selection tests/conformance tests/serving tests/tools/test_profile.py tests/tools/test_released.py \
	-k 'not (flash- or flash] or efficient or hopper or flex or compile or long_list or wide_keys)'
# What meets each private name, each integration and Triton's launcher.
SENSITIVE := -m 'not network' \
	$(addprefix tests/pytorch/,test_private_names.py test_compat.py test_patch.py) \
	tests/pytorch/test_capturing.py::test_a_capture_follows_new_values_and_lengths \
	$(addprefix tests/pytorch/test_compiled.py::,test_jagged test_causal_bias test_debug_log_of_a_compiled_call \
		'test_one_graph_forward_and_backward[cpu]' test_a_compiled_transformer_layer_follows_the_patch_and_our_switches) \
	$(addprefix tests/pytorch/test_distributed.py::,'test_dtensors[2-heads]' 'test_torchs_context_parallel[2-True-True]') \
	tests/pytorch/test_checkpointing.py::test_flops_of_packed_sequences \
	tests/pytorch/test_transforms.py::test_with_default_settings \
	tests/functions/test_refusals.py::test_the_cause_is_named tests/functions/test_meaning.py::test_the_ways_to_change_a_gradient \
	$(addprefix tests/functions/test_graphs.py::,'test_one_graph_serves_every_size[tiled-aot_eager]' test_a_stored_program_still_opens) \
	$(addprefix tests/models/test_families.py::,test_logits_and_gradients test_generation) \
	tests/models/test_kv_cache.py::test_greedy_search tests/models/test_kv_cache_layers.py \
	tests/models/test_compiled_models.py::test_packed_documents_train_with_no_mask \
	tests/models/test_sparse_models.py::test_keys_are_gathered_only_where_few_are_listed \
	tests/models/test_vision_and_diffusion.py \
	tests/serving/test_flash_attn.py::test_dense_and_packed_forms \
	tests/selection/test_switches.py tests/selection/test_torchs_kernels.py \
	tests/tools/test_docs.py::test_the_samples_run tests/tools/test_released.py \
	tests/tools/test_programs.py::test_the_stock_interpreter_runs_a_decode_that_is_split \
	tests/kernels/test_real_launcher.py 'tests/kernels/test_flex_tiles.py::test_the_tightest_calls_fit[wider values]'

.PHONY: demo quick test lint test-oldest test-newest quick-newest newest docs benchmark

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python $(PYTEST)

quick: .venv/installed
	$(BIN)/python $(PYTEST) $(QUICK)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python $(PYTEST)

test-newest: newest
	.venv-newest/bin/python $(PYTEST)

quick-newest: newest
	.venv-newest/bin/python $(PYTEST) $(SENSITIVE)

docs: .venv/installed
	$(BIN)/python -m docs.generate

benchmark: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable '.[test]' 'torch==2.11.*' 'triton==3.6.*' 'llvmlite==0.45.*'
	touch $@

# Resolved again each time, and by uv, which ignores pip's constraints. torch comes first so that nothing holds it back.
newest: .venv-newest/bin/uv
	.venv-newest/bin/uv pip install --quiet --python .venv-newest --upgrade torch triton transformers --editable '.[test]'
	.venv-newest/bin/python -m sdpa_dispatch info

.venv-newest/bin/uv:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet uv
